"""Successive halving over (image, wrong class) pairs: many get a few steps, and the nearest get many.

A pair's distance is the margin left divided by the margin removed so far. Its bend is how far its first
steps fell from what the gradient predicted, as a share of the prediction: the more a model bends, the more a longer
search can add. Neither has a unit, so the scale of the logits does not matter, and neither involves another image, so
neither does the batch.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from advbench import Peak, Rule, Target, Walk, climb, logit_of, targeted_margin
from advbench_plugins.attacks.fast.effort import Effort, Stage
from advbench_plugins.attacks.hunt import Hunt

PIXELS_AT_ONCE = 2**22
NOISE_ALLOWANCE = 2.0
MOMENTUM = 0.6
LEAST_REACH = 0.2
LEAST_BEND, MOST_BEND = 0.06, 1.0


def cosine(first: float, steps: int) -> list[float]:
    return [first * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def with_momentum(sizes: Sequence[float]) -> Rule:
    """Steps along a running mean of the gradients, which evens out the kinks of a ReLU network."""

    def rule(walk: Walk, step: int) -> Tensor:
        mean = walk.memory["mean"] = walk.gradient.add_(walk.memory["mean"], alpha=MOMENTUM) if step else walk.gradient
        if walk.threat.norm == "l2":
            # A pixel pressed against the edge of [0, 1] would take a share of the step and then be clipped.
            mean = mean * (mean.sign().clamp_(min=0) - walk.point).sign_().abs_()
        return torch.add(walk.point, walk.threat.direction(mean), alpha=sizes[step] * walk.threat.eps)

    return rule


class Pairs:
    """One route's table of images × wrong classes. A route is the target, or the target with other gradients."""

    def __init__(self, hunt: Hunt, route: Target, name: str, clean_logits: Tensor, rivals: int, draws: int) -> None:
        self.hunt, self.route, self.name, self.draws = hunt, route, name, draws
        wrong = clean_logits.mean(0).scatter(1, hunt.labels[:, None], -torch.inf)
        self.rivals = wrong.topk(min(rivals, route.classes - 1)).indices
        gaps = self._margins(clean_logits, slice(None))
        self.gap = gaps.mean(0)
        # A random model starts to err before its mean margin reaches zero, and bf16 may hide a break.
        self.noise = NOISE_ALLOWANCE * gaps.std(0) if len(gaps) > 1 else torch.zeros_like(self.gap)
        self.noise += (
            route.logit_error / 4 * (clean_logits[0].amax(1) - clean_logits[0].amin(1)).nan_to_num(0, 0)[:, None]
        )
        self.left = self.gap.clone()
        self.predicted, self.bend = torch.zeros_like(self.gap), torch.full_like(self.gap, MOST_BEND)
        self.tried = torch.zeros_like(self.gap, dtype=torch.bool)
        self.least_bend = 0.0

    def _margins(self, logits: Tensor, rows: Tensor | slice) -> Tensor:
        rival_logits = logits.gather(2, self.rivals[rows].expand(len(logits), -1, -1))
        return (logit_of(logits, self.hunt.labels[rows])[..., None] - rival_logits).float()

    @property
    def distance(self) -> Tensor:
        """It is zero for a broken image's winning class, and infinite where nothing has been gained."""
        ratio = (self.left - self.noise).clamp_min(0) / (self.gap - self.left).clamp_min(0)
        return ratio.nan_to_num(0, torch.inf)

    def _open(self, among: Tensor) -> Tensor:
        """Those of these images that still stand, as a column."""
        return (among & ~self.hunt.broken)[:, None]

    def qualifying(self, stage: Stage, among: Tensor, anyway: Tensor | bool = False) -> Tensor:
        near = ((self.distance < stage.within * self.bend.clamp_min(self.least_bend)) | anyway) & self._open(among)
        return near & (self.left.argsort(1).argsort(1) < stage.classes)

    @property
    def typical_bend(self) -> float:
        """The median, over the images' most promising pairs."""
        bends = self.bend.gather(1, (self.predicted / self.gap).nan_to_num(0).argmax(1, keepdim=True))
        standing = bends[~self.hunt.broken]
        return float(standing.median()) if len(standing) else 0.0

    def observe(self, rows: Tensor, points: Tensor) -> None:
        """Enter points that something else found."""
        logits = self.route.at("precise").logits(points, self.hunt.randomness[rows].fork("observe"), self.draws)
        margins = self._margins(logits, rows).mean(0).nan_to_num(0)
        self.left.scatter_reduce_(0, rows[:, None].expand_as(margins), margins, "amin")

    def estimate(self, among: Tensor, ranks: slice) -> Tensor:
        """Predict the drop of these pairs' margins. Returns each pair's promise: that drop as a share of the margin."""
        hunt, rows = self.hunt, self._open(among).nonzero()[:, 0]
        if (rivals := self.rivals[rows, ranks]).numel():
            draws = hunt.randomness[rows].fork(self.name, "linear")
            self.predicted[rows, ranks] = self.route.linear_gains(
                hunt.images[rows], hunt.labels[rows], rivals, hunt.threat, draws, self.draws
            )
        return (self.predicted / (self.gap - self.noise).clamp_min(1e-30)).nan_to_num(1)

    def search(self, effort: Effort, among: Tensor, tag: str) -> None:
        """Glance at each image's most promising class, then at the others within reach, then restart the nearest."""
        # Most breaks come from the nearest class, and those images need no estimate for the others.
        easy = (self.estimate(among, slice(1)) > 1) & (self.rivals == self.rivals[:, :1])
        self.glance(easy & self._open(among), effort)
        promise = self.estimate(among, slice(1, effort.rivals))
        first = torch.zeros_like(self.tried).scatter_(1, promise.argmax(1, keepdim=True), True)
        self.glance(first & ~easy & self._open(among), effort)
        reach = 1 + LEAST_REACH + effort.reach * (self.bend * first).sum(1, keepdim=True)
        self.glance((promise * reach > 1) & ~first & ~easy & self._open(among), effort)
        for place, stage in enumerate(effort.stages):
            self.restart(self.qualifying(stage, among), stage, (tag, place))

    def glance(self, wanted: Tensor, effort: Effort) -> None:
        """Take a few whole steps from the clean image, measure the bend, and follow up where that looks worthwhile."""
        for rows, ranks in self._pieces(wanted.nonzero()):
            gap, steps = self.gap[rows, ranks], with_momentum([1.0] * effort.glance)
            after_one = -gap

            def rule(walk: Walk, step: int, after_one: Tensor = after_one, steps: Rule = steps) -> Tensor:
                if step == 1:
                    after_one[walk.rows] = walk.value
                return steps(walk, step)

            peak = self._climb(self.route, rows, ranks, "glance", rule, effort.glance, self.hunt.images[rows])
            realised = (gap + torch.stack([after_one, peak.values])) / self.predicted[rows, ranks]
            self.bend[rows, ranks] = ((realised - 1).abs().amax(0) + LEAST_BEND).nan_to_num(1).clamp_max(MOST_BEND)
            # Whole steps can overshoot a break that the gradient promised, as after catastrophic overfitting.
            near = self.qualifying(effort.follow, ~self.hunt.broken, anyway=self.predicted > self.gap)[rows, ranks]
            count = effort.follow.steps
            onward = with_momentum(cosine(1, count))
            self._climb(self.route, rows[near], ranks[near], "follow", onward, count, peak.points[near])

    def restart(self, wanted: Tensor, stage: Stage, tag: object, route: Target | None = None) -> None:
        route, pairs = route or (self.route.at("precise") if stage.precise else self.route), wanted.nonzero()
        attempts = torch.arange(stage.restarts, device=pairs.device).repeat(len(pairs))
        tries = torch.cat([pairs.repeat_interleave(stage.restarts, 0), attempts[:, None]], 1)
        for rows, ranks, attempt in self._pieces(tries):
            rule = with_momentum(cosine(stage.from_best or 2, stage.steps))
            start = self.hunt.points[rows] if stage.from_best else None
            self._climb(route, rows, ranks, tag, rule, stage.steps, start, attempt)

    def _pieces(self, work: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """The columns of `work`, in pieces that bound the memory. Cuts fall between images."""
        if len(work):
            rows = work[:, 0].contiguous()
            piece = torch.searchsorted(rows, rows) // max(1, PIXELS_AT_ONCE // self.hunt.images[0].numel())
            yield from (tuple(part.T) for part in work.split(piece.unique_consecutive(return_counts=True)[1].tolist()))

    def _climb(
        self,
        route: Target,
        rows: Tensor,
        ranks: Tensor,
        tag: object,
        rule: Rule,
        steps: int,
        start: Tensor | None = None,
        attempt: Tensor | int = 0,
    ) -> Peak:
        hunt, rivals = self.hunt, self.rivals[rows, ranks]
        peak = climb(
            route,
            hunt.images[rows],
            hunt.labels[rows],
            hunt.threat,
            hunt.randomness[rows].fork(self.name, tag).vary(rivals + attempt * route.classes),
            loss=targeted_margin,
            rule=rule,
            steps=steps,
            start=start,
            columns=[rivals],
            owners=rows,
            draws=self.draws,
        )
        self.left.view(-1).scatter_reduce_(0, rows * self.left.shape[1] + ranks, -peak.values, "amin")
        self.tried[rows, ranks] = True
        if route.randomized:
            hunt.consider(rows, peak.points)
        else:
            hunt.keep(rows, peak.points, peak.values)
        return peak
