"""`evaluate`: attack a model in memory. Nothing is written to disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advbench.data.image_set import ArrayImages, ImageSet
from advbench.evaluation.attack import Attack, Search
from advbench.evaluation.bench import Bench, Outcome, chunks_of, continued, sweep
from advbench.evaluation.judge import NO_PREDICTION, Verdicts
from advbench.evaluation.target import Target
from advbench.hardware import pick_device
from advbench.importing import import_file
from advbench.loading import LoadedModel, Loader
from advbench.options import require
from advbench.presets import Preset
from advbench.progress import say, tracking
from advbench.registry import Registry
from advbench.statistics import interval, worst_choice
from advbench.threat import Threat

__all__ = ["LoadedModel", "Loader", "Preset", "Registry", "Report", "evaluate", "import_file", "say", "tracking"]


@dataclass(frozen=True)
class Report:
    """Accuracies are fractions. For a random model they are expected accuracies, as are the per-image `scores`."""

    clean_accuracy: float
    robust_accuracy: float
    accuracies: dict[str, float | None]
    """By column. None where the attack does not apply to the model."""
    scores: Tensor
    adversarial: Tensor
    predictions: Tensor
    flags: list[str]
    passes: float
    """Forward plus backward, per image."""

    @property
    def interval(self) -> tuple[float, float]:
        return interval(self.scores.cpu())


def evaluate(
    model: Any,
    images: Any,
    labels: Any,
    eps: float | str = 8 / 255,
    norm: str = "linf",
    suite: str = "fast",
    seed: int = 0,
    *,
    attacks: Sequence[str | Attack] = (),
    options: Mapping[str, Any] | None = None,
    views: Mapping[str, Any] | Sequence[Any] = (),
    surrogate: Any = None,
    plugins: Sequence[str | Path] = (),
    batch_size: int | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Attack `model` on N×C×H×W `images` (uint8, or floats in [0, 1]) and report the worst case for each.

    `attacks` replaces the suite, and `options` reaches attacks' options, as in `{"fast.budget": 4}`. `views` are
    differentiable stand-ins for the model, and `surrogate` is a model to transfer from.
    """
    with torch.inference_mode(False):
        threat, registry = Threat.parse(norm, eps), Registry(plugins)
        settings = registry.group_settings(options or {}, kinds=("attacks",))
        searches = registry.searches(suite, [attacks] if isinstance(attacks, str) else attacks, settings)
        test_set = ArrayImages.checked(images, labels)
        views = [views] if callable(views) else views
        stand_ins = views if isinstance(views, Mapping) else {f"view{place}": view for place, view in enumerate(views)}
        bench = Bench(
            model,
            test_set,
            seed,
            pick_device(device),
            batch_size=batch_size,
            views=registry.all("views"),
            stand_ins=stand_ins,
        )
        return report_on(bench, searches, threat, None if surrogate is None else bench.surrogate(surrogate))


def report_on(bench: Bench, searches: Mapping[str, Search], threat: Threat, surrogate: Target | None = None) -> Report:
    """Run each column's search on a model that is already on the bench."""
    distinct = dict.fromkeys(searches.values())
    usable = [search for search in distinct if search.attack.applies(bench.target_of(search, surrogate))]
    require(bool(usable), f"None of {', '.join(searches)} applies to this model, so there is nothing to report.")
    clean = _Tally(bench.test_set, keep_images=False)
    for rows in chunks_of(bench.test_set):
        clean.store(rows, bench.clean(rows))
    tallies = {search: _attack(bench, search, threat, surrogate) for search in usable}
    return _report(clean, list(tallies.values()), {name: tallies.get(search) for name, search in searches.items()})


class _Tally:
    """One attack's verdicts on all the images, filled in a chunk at a time on the inputs' device."""

    def __init__(self, test_set: ImageSet, *, keep_images: bool = True) -> None:
        count, device = len(test_set), test_set.labels.device
        images = torch.empty(count, *(test_set.shape if keep_images else ()), device=device)
        numbers = (torch.empty(count, dtype=kind, device=device) for kind in (torch.float64, torch.float64, torch.long))
        self.verdicts, self.keep_images = Verdicts(images, *numbers), keep_images
        self.chunks: dict[range, Outcome] = {}

    def store(self, rows: range, outcome: Outcome) -> None:
        kept = Verdicts(*(column[rows.start : rows.stop] for column in self.verdicts))
        for place, (column, values) in enumerate(zip(kept, outcome.verdicts, strict=True)):
            if place or self.keep_images:
                column.copy_(values)
        outcome = continued(self.chunks.get(rows), outcome)
        self.chunks[rows] = Outcome(kept, outcome.flags, outcome.passes, outcome.seconds)

    @property
    def accuracy(self) -> float:
        return float(self.verdicts.scores.mean())


def _attack(bench: Bench, search: Search, threat: Threat, surrogate: Target | None) -> _Tally:
    test_set = bench.test_set
    tally = _Tally(test_set)

    def solve(chunks: Sequence[range], flags: frozenset[str]) -> list[frozenset[str]]:
        for rows in chunks:
            earlier = tally.chunks[rows].verdicts.images if rows in tally.chunks else None

            def progress(fraction: float, rows: range = rows) -> None:
                show((rows.start + fraction * len(rows)) / len(test_set))

            progress(0)
            outcome = bench.attack(
                search, threat, rows, flags=flags, earlier=earlier, surrogate=surrogate, progress=progress
            )
            tally.store(rows, outcome)
        return [tally.chunks[rows].flags for rows in chunks]

    with tracking(search.name) as show:
        sweep(search.attack, chunks_of(test_set, search.attack.chunk_size), solve)
    return tally


def _report(clean: _Tally, tallies: list[_Tally], columns: Mapping[str, _Tally | None]) -> Report:
    accuracies = {name: None if tally is None else tally.accuracy for name, tally in columns.items()}
    outcomes = [outcome for tally in (clean, *tallies) for outcome in tally.chunks.values()]
    flags = set().union(*(outcome.flags for outcome in outcomes))
    if any((outcome.verdicts.predictions == NO_PREDICTION).any() for outcome in outcomes):
        flags.add("nan-logits")
    verdicts = [tally.verdicts for tally in tallies]
    choice = worst_choice([each.scores.cpu() for each in verdicts], [each.selection.cpu() for each in verdicts])
    worst = verdicts[0]
    for place, other in enumerate(verdicts[1:], 1):
        for column, values in zip(worst, other, strict=True):
            column[choice == place] = values[choice == place]
    passes = sum(outcome.passes for outcome in outcomes) / len(choice)
    robust = float(worst.scores.mean())
    return Report(
        clean.accuracy, robust, accuracies, worst.scores, worst.images, worst.predictions, sorted(flags), passes
    )
