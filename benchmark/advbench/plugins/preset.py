"""The contract of a preset: defaults for `run`, which flags override."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Preset:
    """With no `recipe`, each defense trains by its own. With no `n`, the whole test set is used.

    `default_on` makes this the preset that `run` takes on that kind of device when no preset or data set is named.
    `lends_on` does the same for a named data set, which borrows only the network and the recipe.
    `arch_by_dataset` overrides `arch`, and `surrogates` swaps the networks that attacks ask for with cheaper ones.
    """

    name: str
    dataset: str
    arch: str
    recipe: str | None = None
    n: int | None = None
    default_on: Literal["cpu", "gpu"] | None = None
    lends_on: Literal["cpu", "gpu"] | None = None
    arch_by_dataset: Mapping[str, str] = field(default_factory=dict)
    surrogates: Mapping[str, str] = field(default_factory=dict)
    description: str = ""
