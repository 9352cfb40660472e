"""Boards, from run records."""
