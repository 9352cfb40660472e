"""Store each adversarial image in the coarsest form that the judge scores the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from advbench.base.randomness import Randomness
from advbench.evaluation.chunks import Outcome
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.judge import Verdicts
from advbench.results.stored_images import EXACT, Changes, changed
from advbench.results.stored_result import StoredResult
from advbench.threats.threat import Threat, per_image

STEPS = (1.2, 0.4, 0.05)
"""The grids that a change is rounded to in turn, in units of its root mean square."""


def _agree(first: Verdicts, second: Verdicts, rows: Tensor) -> Tensor:
    same = (first.scores == second.scores[rows]) & (first.predictions == second.predictions[rows])
    return same & (first.share_right == second.share_right[rows])


def _rounded(change: Tensor, threat: Threat, coarseness: float) -> tuple[np.ndarray, np.ndarray]:
    largest, typical = change.abs().amax((1, 2, 3)).clamp_min(1e-30), change.square().mean((1, 2, 3)).sqrt()
    steps = largest / (largest / (coarseness * typical)).round().clamp(1, 127)
    if threat.eight_bit:
        steps = (steps * 255).round().clamp_min(1) / 255
    levels = (change / per_image(steps)).round().clamp(-127, 127)
    # Rounding can lengthen a change.
    steps *= (threat.eps / threat.size(levels * per_image(steps))).nan_to_num(1).clamp(1e-3, 1)
    return steps.cpu().numpy(), levels.to(torch.int8).cpu().numpy()


def compacted(
    outcome: Outcome, evaluator: Evaluator, threat: Threat, unattacked: tuple[Verdicts, Tensor, Randomness]
) -> tuple[Outcome, Changes]:
    """The outcome without its images, and those as changes. An image that did no harm is not kept at all."""
    (clean, labels, randomness), found = unattacked, outcome.verdicts
    found = Verdicts(*(column.to(labels.device) for column in found))
    originals, everyone = clean.images.cpu().numpy(), torch.arange(len(labels), device=labels.device)
    steps, levels = np.zeros(len(labels), np.float32), np.zeros(originals.shape, np.int8)
    selection, sizes = clean.selection.clone(), torch.zeros(len(labels), device=labels.device)
    rows = everyone[~_agree(clean, found, everyone)]
    with evaluator.running():
        # With no radius to keep to, rounding would blur the size of a smallest break.
        for coarseness in (each for each in STEPS if len(rows) and threat.eps < math.inf):
            places = rows.cpu().numpy()
            steps[places], levels[places] = _rounded(found.images[rows] - clean.images[rows], threat, coarseness)
            images = torch.from_numpy(changed(originals[places], steps[places], levels[places])).to(rows.device)
            again = evaluator.judge.score(images, labels[rows], randomness[rows])
            selection[rows], sizes[rows] = again.selection, threat.size(images - clean.images[rows]).float()
            rows = rows[~(_agree(again, found, rows) & threat.contains(images, clean.images[rows]))]
    steps[rows.cpu().numpy()], exact = EXACT, found.images[rows]
    selection[rows], sizes[rows] = found.selection[rows], threat.size(exact - clean.images[rows]).float()
    changes = Changes(steps, levels[steps > 0], exact.cpu().numpy(), sizes.cpu().numpy())
    return replace(outcome, verdicts=found._replace(selection=selection)).without_images(), changes


@dataclass(frozen=True)
class OnDisk:
    """A store of chunks, in a run's folder."""

    stored: StoredResult
    evaluator: Evaluator
    threat: Threat

    def rounds(self, rows: range) -> list[frozenset[str]]:
        return self.stored.rounds(rows)

    def read(self, rows: range) -> Outcome | None:
        return self.stored.read(rows, self.evaluator.test_set.batch(rows)[0]) if self.rounds(rows) else None

    def write(self, rows: range, outcome: Outcome, earlier: Sequence[frozenset[str]]) -> None:
        unattacked = self.evaluator.unattacked(rows)
        self.stored.write(rows, *compacted(outcome, self.evaluator, self.threat, unattacked), earlier)
