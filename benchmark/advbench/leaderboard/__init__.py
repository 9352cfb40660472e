"""Boards from run records, and tables from boards."""

from advbench.leaderboard.board_file import read_board
from advbench.leaderboard.comparison import Comparison, compare
from advbench.leaderboard.publication import Published, publish
from advbench.leaderboard.withdrawal import withdraw

__all__ = ["Comparison", "Published", "compare", "publish", "read_board", "withdraw"]
