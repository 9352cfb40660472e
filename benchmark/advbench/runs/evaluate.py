"""`evaluate`: attack a model in memory, and put nothing on record."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from advbench.base.errors import require
from advbench.base.hardware import pick_device
from advbench.base.numbers import ANY_RADIUS
from advbench.base.progress import say
from advbench.base.randomness import preserving_global_state
from advbench.data.corruptions import CorruptedImages
from advbench.data.image_set import ArrayImages, ImageSet
from advbench.data.streamed import StreamedImages
from advbench.evaluation.attack import DEFAULT_SUITE, Attack, Search
from advbench.evaluation.chunks import Outcome, chunks_of, merged
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.judge import Verdicts
from advbench.evaluation.target import Target
from advbench.models.adapter import Function
from advbench.models.normalisation import Normalisation, Normalised
from advbench.plugins.registry import Registry
from advbench.results.corruption_scores import CorruptionScores
from advbench.results.flags import meaning
from advbench.results.run_folder import RunFolder
from advbench.results.schema import UNRELIABLE
from advbench.results.statistics import by_class, interval, worst_choice
from advbench.results.stored_result import StoredResult
from advbench.runs.compaction import OnDisk
from advbench.runs.driver import ChunkAttack, sweep
from advbench.threats.goal import ANY_WRONG_CLASS, Goal
from advbench.threats.targeted import goal_from
from advbench.threats.threat import DEFAULT_NORM, Threat


@dataclass(frozen=True)
class Report:
    """Accuracies are fractions. For a random model they are expected accuracies, as are the per-image `scores`."""

    clean_accuracy: float
    robust_accuracy: float
    accuracies: dict[str, float | None]
    """By column. None where the attack does not apply to the model."""
    scores: Tensor
    adversarial: Any
    """A tensor. For streamed images, a sequence that reads them as they are asked for."""
    predictions: Tensor
    flags: list[str]
    passes: float
    """Forward plus backward, per image."""
    clean_by_class: dict[int, float]
    robust_by_class: dict[int, float]
    refused: float | None = None
    """The share of clean images that the model refused, if it has a reject class."""
    radii: Tensor | None = None
    """From the radius suite, the size of each image's smallest break: 0 if it is wrong anyway, and infinite if none."""

    @property
    def worst_class(self) -> int:
        return min(self.robust_by_class, key=self.robust_by_class.__getitem__)

    @property
    def worst_class_accuracy(self) -> float:
        return self.robust_by_class[self.worst_class]

    @property
    def interval(self) -> tuple[float, float]:
        return interval(self.scores.cpu())


def evaluate(
    model: Any,
    images: Any,
    labels: Any = None,
    eps: float | str = 8 / 255,
    norm: str = DEFAULT_NORM,
    suite: str = DEFAULT_SUITE,
    seed: int = 0,
    *,
    attacks: Sequence[str | Attack | type[Attack]] = (),
    options: Mapping[str, Any] | None = None,
    views: Mapping[str, Any] | Sequence[Any] = (),
    surrogate: Any = None,
    goal: Goal = ANY_WRONG_CLASS,
    normalize: Normalisation | None = None,
    reject_class: int | None = None,
    targets: Any = None,
    eight_bit: bool = False,
    clean_check: bool = True,
    plugins: Sequence[str | Path] = (),
    batch_size: int | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Attack `model` on N×C×H×W `images` (uint8, or floats in [0, 1]) and report the worst case for each.

    In place of images and labels, it takes a DataLoader or a Dataset.

    `attacks` replaces the suite, and `options` reaches attacks' options, as in `{"NAME.option": 4}`. `views` are
    differentiable surrogates of the model, and `surrogate` is a model to transfer from.
    """
    with torch.inference_mode(False):
        registry = Registry(plugins)
        settings = registry.group_settings(options or {}, kinds=("attacks",))
        searches = registry.searches(
            suite, [attacks] if isinstance(attacks, str | type | Attack) else attacks, settings
        )
        test_set = _test_set(images, labels)
        is_minimal = any(search.attack.minimal for search in searches.values())
        corrupt = None if attacks else registry.get("suites", suite).corrupt
        threat = registry.threat(norm, ANY_RADIUS if is_minimal or corrupt else eps, eight_bit)
        test_set = CorruptedImages(test_set, corrupt("", test_set)) if corrupt else test_set
        if reject_class is not None or targets is not None:
            require(goal is ANY_WRONG_CLASS, "A goal takes the place of reject_class and targets. Give only one.")
            goal = goal_from(reject_class, targets)
        if normalize is not None:
            model = Normalised(model if isinstance(model, nn.Module) else Function(model), normalize)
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
        evaluator.check_threat(threat)
        if isinstance(test_set, CorruptedImages):
            return _report_on_corruptions(evaluator, test_set)
        return report_on(evaluator, searches, threat, None if surrogate is None else evaluator.surrogate(surrogate))


def _test_set(images: Any, labels: Any) -> ImageSet:
    is_streamed = isinstance(images, DataLoader | TorchDataset)
    require(
        labels is None or not is_streamed, "A DataLoader or a Dataset brings its own labels. Write the radius as eps=."
    )
    if labels is not None:
        return ArrayImages.checked(images, labels)
    require(not isinstance(images, Tensor | np.ndarray), "Give the images' labels too.")
    with preserving_global_state(torch.device("cpu")):
        return StreamedImages(images)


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


@dataclass
class StreamedResults(Sequence[Tensor]):
    """Each input's worst image, from a temporary folder that lasts as long as this does."""

    test_set: ImageSet
    results: Sequence[StoredResult]
    chosen: Tensor
    folder: TemporaryDirectory[str]

    def __post_init__(self) -> None:
        self.shape = torch.Size([len(self.test_set), *self.test_set.shape])
        self._chunks = [list(result.chunks(len(self))) for result in self.results]
        self._images = lru_cache(len(self.results))(lambda place, rows: self.results[place].images(rows, self.test_set))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if (wanted := torch.arange(len(self))[index]).ndim:
            return (
                torch.stack([self[row] for row in wanted.tolist()]) if len(wanted) else torch.empty(0, *self.shape[1:])
            )
        row, place = int(wanted), int(self.chosen[wanted])
        rows = self._chunks[place][row // len(self._chunks[place][0])]
        return self._images(place, rows)[row - rows.start].clone()


def report_on(
    evaluator: Evaluator, searches: Mapping[str, Search], threat: Threat, surrogate: Target | None = None
) -> Report:
    """Run each column's search on the evaluator's model."""
    test_set, device = evaluator.test_set, evaluator.test_set.labels.device
    applicable = [each for each in dict.fromkeys(searches.values()) if evaluator.applies(each, threat, surrogate)]
    tries = [(search, member) for search in applicable for member in threat.members]
    require(bool(applicable), f"None of {', '.join(searches)} applies to this model under {threat.norm}.")
    clean = merged([evaluator.clean(rows).without_images() for rows in chunks_of(test_set)])
    folder = TemporaryDirectory(prefix="advbench-") if isinstance(test_set, StreamedImages) else None
    stores: list[Any] = [
        OnDisk(StoredResult(RunFolder(Path(folder.name)), str(place)), evaluator, member)
        if folder
        else _InMemory(device)
        for place, (_, member) in enumerate(tries)
    ]
    results = {}
    for (search, member), store in zip(tries, stores, strict=True):
        work = ChunkAttack(search.name, evaluator, search, member, surrogate, store)
        chunks, read = sweep(search.attack, test_set, store.rounds, work), store.stored.read if folder else store.read
        results[search, member] = merged([read(rows).without_images() for rows in chunks])
    verdicts = [result.verdicts for result in results.values()]
    (chosen, scores), everyone = _worst(verdicts, device), torch.arange(len(test_set), device=device)
    adversarial = (
        StreamedResults(test_set, [store.stored for store in stores], chosen, folder)
        if folder
        else _gathered(stores, chosen, test_set)
    )
    accuracies = {
        search: float(_worst([results[search, member].verdicts for member in threat.members], device)[1].mean())
        for search in applicable
    }
    spent, refusal = [clean, *results.values()], evaluator.goal.record.get("reject_class")
    flags = sorted({flag for each in spent for flag in each.reported_flags})
    if UNRELIABLE in flags:
        say(f"{UNRELIABLE}: {meaning(UNRELIABLE)}")
    return Report(
        float(clean.verdicts.scores.mean()),
        float(scores.mean()),
        {name: accuracies.get(search) for name, search in searches.items()},
        scores,
        adversarial,
        torch.stack([each.predictions for each in verdicts]).to(device)[chosen, everyone],
        flags,
        sum(each.passes for each in spent) / len(test_set),
        by_class(clean.verdicts.scores.cpu(), test_set.labels.cpu()),
        by_class(scores.cpu(), test_set.labels.cpu()),
        None if refusal is None else float((clean.verdicts.predictions == refusal).double().mean()),
        _radii(test_set, adversarial, scores, threat) if threat.eps == math.inf else None,
    )


def _worst(verdicts: Sequence[Verdicts], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each image, the place of the verdicts that did best on it, and their score."""
    scores = torch.stack([each.scores.cpu() for each in verdicts])
    chosen = torch.from_numpy(worst_choice(list(scores), [each.selection.cpu() for each in verdicts]))
    return chosen.to(device), scores.gather(0, chosen[None])[0].to(device)


def _radii(test_set: ImageSet, adversarial: Any, scores: Tensor, threat: Threat) -> Tensor:
    changes = (adversarial[rows.start : rows.stop] - test_set.batch(rows)[0] for rows in chunks_of(test_set))
    return torch.cat([threat.size(each) for each in changes]).masked_fill(scores > 0, torch.inf)


def _report_on_corruptions(evaluator: Evaluator, test_set: CorruptedImages) -> Report:
    """The robust accuracy is the mean, and there are no adversarial images."""
    whole, count = merged([evaluator.clean(rows).without_images() for rows in chunks_of(test_set)]), len(test_set.clean)
    found, labels = CorruptionScores.of(whole.verdicts.scores.cpu().numpy(), test_set.record), test_set.labels[:count]
    return Report(
        float(found.clean.mean()),
        float(found.mean.mean()),
        {name: float(scores.mean()) for name, scores in found.by_corruption.items()},
        torch.from_numpy(found.mean),
        None,
        whole.verdicts.predictions[:count],
        sorted({*whole.reported_flags, *test_set.corruptions.flags}),
        whole.passes / count,
        by_class(found.clean, labels),
        by_class(found.mean, labels),
    )


def _gathered(stores: Sequence[_InMemory], chosen: Tensor, test_set: ImageSet) -> Tensor:
    adversarial = torch.empty(len(test_set), *test_set.shape, device=chosen.device)
    for place, store in enumerate(stores):
        # Each chunk is freed as it is copied, so the images are never held twice.
        while store.outcomes:
            rows, outcome = store.outcomes.popitem()
            wins = (chosen[rows.start : rows.stop] == place).nonzero()[:, 0]
            adversarial[rows.start + wins] = outcome.verdicts.images[wins]
    return adversarial
