"""The two recipes of every built-in defense."""

from dataclasses import replace
from typing import Any

from advbench import Recipe


def paper_and_authors(authors: Recipe, **table_7: Any) -> tuple[Recipe, Recipe]:
    """`paper` is the authors' recipe, but for the values that Table 7 of the PhaseAT paper gives differently."""
    return replace(authors, name="paper", **table_7), authors
