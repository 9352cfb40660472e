"""The judge: the only place where a score is made. It uses the unmodified model at full precision."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from advbench.base.errors import PluginError
from advbench.base.hardware import full_precision
from advbench.base.randomness import Randomness
from advbench.models.batching import Batcher, join
from advbench.models.classifier import Classifier
from advbench.threats.goal import Goal, predict
from advbench.threats.threat import Threat

JUDGE_VERSION = 1
SELECTION_DRAWS = 32
SCORING_DRAWS = 64


class Verdicts(NamedTuple):
    """One image per input, with what the model makes of it.

    `scores` is the share of fresh draws that are right: 0 or 1 unless the model is random. `selection` orders
    candidates for the same input, lowest first, by other draws. The prediction on NaN logits is -1.
    """

    images: Tensor
    scores: Tensor
    selection: Tensor
    predictions: Tensor


def check_candidates(candidates: Any, images: Tensor, threat: Threat, author: str) -> Tensor:
    """Return the candidates as float32 if every one is admissible. `author` says who proposed them."""
    if not isinstance(candidates, Tensor) or candidates.shape != images.shape:
        got = f"shape {tuple(candidates.shape)}" if isinstance(candidates, Tensor) else type(candidates).__name__
        raise PluginError(f"{author} gave {got} for images of shape {tuple(images.shape)}. Nothing was scored.")
    candidates = candidates.detach().to(images.device, torch.float32).contiguous()
    refused = ~threat.contains(candidates, images)
    if refused.any():
        bad = candidates[refused]
        if not bad.isfinite().all():
            fault = "with NaN or infinite pixels"
        elif bad.min() < 0 or bad.max() > 1:
            fault = f"with pixels in [{bad.min():.4g}, {bad.max():.4g}], outside [0, 1]"
        else:
            fault = f"outside the {threat} ball, at distances up to {threat.size(bad - images[refused]).max():.6g}"
        raise PluginError(f"{author} gave {len(bad)} of {len(images)} images {fault}. Nothing was scored.")
    return candidates


class Judge:
    def __init__(self, model: Classifier, batcher: Batcher, goal: Goal) -> None:
        self.model, self.batcher, self.goal = model, batcher, goal

    def logits(self, images: Tensor, randomness: Randomness | None, draws: int = 1) -> Tensor:
        def work(rows: slice) -> Tensor:
            return self.model(images[rows].contiguous(), None if randomness is None else randomness[rows], draws)

        with torch.no_grad(), full_precision(images.device):
            return join(self.batcher.map(work, len(images)), 1)

    def score(self, images: Tensor, labels: Tensor, randomness: Randomness) -> Verdicts:
        """`randomness` is that of the clean images, so that all candidates for an image meet the same draws."""
        logits = self.logits(images, randomness.fork("judge", "score"), SCORING_DRAWS)
        predictions = predict(logits)
        scores = selection = self.goal.is_safe(predictions, labels).double().mean(0)
        if self.model.randomized:
            logits = self.logits(images, randomness.fork("judge", "select"), SELECTION_DRAWS)
            selection = self.goal.is_safe(predict(logits), labels).double().mean(0)
        # The margin, as a share of the logits' range, is too small to do more than break ties.
        lead = (self.goal.margins(logits, labels) / (logits.amax(2) - logits.amin(2))).nan_to_num(0, 0, 0).mean(0)
        return Verdicts(images, scores, selection + (1 - lead) / (4 * SELECTION_DRAWS), predictions.mode(0).values)

    def challenge(
        self, held: Verdicts, rows: Tensor, candidates: Tensor, labels: Tensor, randomness: Randomness
    ) -> Verdicts:
        """Score checked candidates for some rows, and keep for each image whichever is worse for the model."""
        new = self.score(candidates, labels[rows], randomness[rows])
        wins = new.selection < held.selection[rows]
        return Verdicts(*(old.index_put((rows[wins],), fresh[wins]) for old, fresh in zip(held, new, strict=True)))


def is_robust(verdicts: Verdicts) -> Tensor:
    """The images on which some selection draw is still right."""
    return verdicts.selection >= 1 / SELECTION_DRAWS
