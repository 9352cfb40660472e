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
ROUNDING = 2e-5
"""Two logits closer than this share of the largest are tied: another machine's sums may order them otherwise."""


class Verdicts(NamedTuple):
    """One image per input, with what the model makes of it.

    `scores` is the share of fresh draws that are right: 0 or 1 unless the model is random. `selection` orders
    candidates for the same input, lowest first, by other draws. The prediction on NaN logits is -1.
    """

    images: Tensor
    scores: Tensor
    selection: Tensor
    predictions: Tensor

    @property
    def share_right(self) -> Tensor:
        """Of the selection draws."""
        return (self.selection * SELECTION_DRAWS).floor() / SELECTION_DRAWS

    @property
    def lead(self) -> Tensor:
        """The margin of the best target class, as a share of the logits' range."""
        return 1 - (self.selection - self.share_right) * 4 * SELECTION_DRAWS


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
    def __init__(self, model: Classifier, batcher: Batcher, goal: Goal, device: torch.device) -> None:
        self.model, self.batcher, self.goal, self.device = model, batcher, goal, device

    def logits(self, images: Tensor, randomness: Randomness | None, draws: int = 1) -> Tensor:
        def work(rows: slice) -> Tensor:
            return self.model(images[rows].contiguous(), None if randomness is None else randomness[rows], draws)

        with torch.no_grad(), full_precision(images.device):
            return join(self.batcher.map(work, len(images)), 1)

    def tolerance(self, logits: Tensor) -> Tensor:
        """For each draw and image, the gap within which two logits are tied."""
        return max(ROUNDING, 4 * torch.finfo(self.model.dtype).eps) * logits.nan_to_num(0, 0, 0).abs().amax(2)

    def replays(self, image: Tensor) -> bool:
        """Whether an image meets the same draws in any batch. Dropout's depend on the batch and the device."""
        if not self.model.randomized:
            return True
        twice = image.repeat(2, 1, 1, 1)
        logits, again = (self.model(each, Randomness.for_images(each, 0), 4).detach() for each in (twice, image))
        return bool(((logits - again).nan_to_num(0).abs() <= self.tolerance(logits)[..., None]).all())

    def score(
        self, images: Tensor, labels: Tensor, randomness: Randomness, originals: Tensor | None = None
    ) -> Verdicts:
        """`randomness` is that of the clean images, so that all candidates for an image meet the same draws.

        An image that equals its place in `originals` is scored as a clean one.
        """
        is_clean = (
            torch.zeros_like(labels, dtype=torch.bool) if originals is None else (images == originals).flatten(1).all(1)
        )

        def share_right(predictions: Tensor) -> Tensor:
            right, safe = self.goal.is_right(predictions, labels), self.goal.is_safe(predictions, labels)
            return torch.where(is_clean, right, safe).double().mean(0)

        logits = self.logits(images, randomness.fork("judge", "score"), SCORING_DRAWS)
        predictions = predict(logits)
        scores = selection = share_right(predictions)
        if self.model.randomized:
            logits = self.logits(images, randomness.fork("judge", "select"), SELECTION_DRAWS)
            selection = share_right(predict(logits))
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
