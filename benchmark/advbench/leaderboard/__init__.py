"""Boards from run records, and tables from boards."""

from advbench.leaderboard.board_file import read_board

__all__ = ["read_board"]
