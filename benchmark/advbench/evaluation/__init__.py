"""Attacks search on a target and propose images. The judge scores them."""
