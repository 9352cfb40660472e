"""`evaluate`: attack a model in memory. Nothing is written to disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advbench.base.errors import require
from advbench.base.hardware import pick_device
from advbench.base.progress import say
from advbench.data.image_set import ArrayImages
from advbench.evaluation.attack import DEFAULT_SUITE, Attack, Search
from advbench.evaluation.chunks import Outcome, chunks_of, merged
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.judge import Verdicts
from advbench.evaluation.target import Target
from advbench.plugins.registry import Registry
from advbench.results.flags import meaning
from advbench.results.schema import UNRELIABLE
from advbench.results.statistics import interval, worst_choice
from advbench.runs.driver import ChunkAttack, sweep
from advbench.threats.goal import ANY_WRONG_CLASS, Goal
from advbench.threats.threat import DEFAULT_NORM, Threat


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
    norm: str = DEFAULT_NORM,
    suite: str = DEFAULT_SUITE,
    seed: int = 0,
    *,
    attacks: Sequence[str | Attack] = (),
    options: Mapping[str, Any] | None = None,
    views: Mapping[str, Any] | Sequence[Any] = (),
    surrogate: Any = None,
    goal: Goal = ANY_WRONG_CLASS,
    clean_check: bool = True,
    plugins: Sequence[str | Path] = (),
    batch_size: int | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Attack `model` on N×C×H×W `images` (uint8, or floats in [0, 1]) and report the worst case for each.

    `attacks` replaces the suite, and `options` reaches attacks' options, as in `{"NAME.option": 4}`. `views` are
    differentiable surrogates of the model, and `surrogate` is a model to transfer from.
    """
    with torch.inference_mode(False):
        registry = Registry(plugins)
        threat = registry.threat(norm, eps)
        settings = registry.group_settings(options or {}, kinds=("attacks",))
        searches = registry.searches(suite, [attacks] if isinstance(attacks, str) else attacks, settings)
        test_set = ArrayImages.checked(images, labels)
        views = [views] if callable(views) else views
        given = views if isinstance(views, Mapping) else {f"view{place}": view for place, view in enumerate(views)}
        evaluator = Evaluator(
            model,
            test_set,
            seed,
            pick_device(device),
            batch_size=batch_size,
            views=registry.all("views"),
            given_views=given,
            goal=goal,
        )
        if clean_check:
            evaluator.check_clean()
        return report_on(evaluator, searches, threat, None if surrogate is None else evaluator.surrogate(surrogate))


@dataclass
class _InMemory:
    """A store of chunks, on the device of the caller's own images."""

    device: torch.device
    outcomes: dict[range, Outcome] = field(default_factory=dict)
    flags: dict[range, list[frozenset[str]]] = field(default_factory=dict)

    def rounds(self, rows: range) -> list[frozenset[str]]:
        return self.flags.get(rows, [])

    def read(self, rows: range) -> Outcome | None:
        return self.outcomes.get(rows)

    def write(self, rows: range, outcome: Outcome, earlier: Sequence[frozenset[str]]) -> None:
        self.outcomes[rows] = replace(outcome, verdicts=Verdicts(*(each.to(self.device) for each in outcome.verdicts)))
        self.flags[rows] = [*earlier, outcome.flags]

    def summary(self) -> Outcome:
        return merged([outcome.without_images() for outcome in self.outcomes.values()])


def report_on(
    evaluator: Evaluator, searches: Mapping[str, Search], threat: Threat, surrogate: Target | None = None
) -> Report:
    """Run each column's search on the evaluator's model."""
    test_set, device = evaluator.test_set, evaluator.test_set.labels.device
    stores = {each: _InMemory(device) for each in searches.values() if evaluator.applies(each, threat, surrogate)}
    require(bool(stores), f"None of {', '.join(searches)} applies to this model under {threat.norm}.")
    clean = merged([evaluator.clean(rows).without_images() for rows in chunks_of(test_set)])
    for search, store in stores.items():
        sweep(search.attack, test_set, store, ChunkAttack(search.name, evaluator, search, threat, surrogate, store))
    results = {search: store.summary() for search, store in stores.items()}
    verdicts = [result.verdicts for result in results.values()]
    choice = worst_choice([each.scores.cpu() for each in verdicts], [each.selection.cpu() for each in verdicts])
    chosen, everyone = torch.from_numpy(choice).to(device), torch.arange(len(test_set), device=device)
    scores = torch.stack([each.scores for each in verdicts])[chosen, everyone]
    adversarial = torch.empty(len(test_set), *test_set.shape, device=device)
    for place, store in enumerate(stores.values()):
        # Each chunk is freed as it is copied, so the images are never held twice.
        while store.outcomes:
            rows, outcome = store.outcomes.popitem()
            wins = (chosen[rows.start : rows.stop] == place).nonzero()[:, 0]
            adversarial[rows.start + wins] = outcome.verdicts.images[wins]
    accuracies = {search: float(result.verdicts.scores.mean()) for search, result in results.items()}
    spent = [clean, *results.values()]
    flags = sorted({flag for each in spent for flag in each.reported_flags})
    if UNRELIABLE in flags:
        say(f"{UNRELIABLE}: {meaning(UNRELIABLE)}")
    return Report(
        float(clean.verdicts.scores.mean()),
        float(scores.mean()),
        {name: accuracies.get(search) for name, search in searches.items()},
        scores,
        adversarial,
        torch.stack([each.predictions for each in verdicts])[chosen, everyone],
        flags,
        sum(each.passes for each in spent) / len(test_set),
    )
