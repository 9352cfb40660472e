"""What the user allows to be loaded for a run. A record's own word is never enough to import or open anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Consent:
    """`trust` takes from the record whichever of the model, weights, data set and plugins the user left out."""

    model: str = ""
    weights: str | Path = ""
    dataset: str | Path = ""
    plugins: Sequence[str | Path] = ()
    trust: bool = False
    device: str = ""
    batch_size: int | None = None
    arch: str = ""
