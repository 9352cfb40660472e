"""Boards as Markdown, LaTeX and RobustBench's entries."""
