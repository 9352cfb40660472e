"""Successive halving over (image, target class) pairs: many get a few steps, and the nearest get many.

A pair's distance is the margin left divided by the margin removed so far. Its linearisation error is how far its
first steps fell from what the gradient predicted, as a share of the prediction: the larger that is, the more a longer
search can add. Neither has a unit, so the scale of the logits does not matter, and neither involves another image, so
neither does the batch.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from advbench import Ascent, BestIterate, LossAndGradient, Rule, Target, ascend, ascend_on
from advbench_plugins.attacks.best_so_far import BestSoFar, best_of_each
from advbench_plugins.attacks.fast.effort import Effort, Stage

PIXELS_AT_ONCE = 2**22
NOISE_ALLOWANCE = 2.0
LEAST_REACH = 0.2
LEAST_ERROR, MOST_ERROR = 0.06, 1.0


def cosine(first: float, steps: int) -> list[float]:
    return [first * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def with_momentum(sizes: Sequence[float]) -> Rule:
    """The threat's own steps, which follow a running mean of the gradients."""
    return lambda state, step: state.ball.advance(state.point, state.gradient, sizes[step], state.memory)


class Pairs:
    """One view's table of images × target classes. The model itself counts as a view."""

    def __init__(
        self, best: BestSoFar, view: Target, name: str, clean_logits: Tensor, classes: int, draws: int
    ) -> None:
        self.best, self.view, self.name, self.draws = best, view, name, draws
        self.classes = best.goal.nearest_classes(clean_logits, best.labels, classes)
        gaps = self._margins(clean_logits, slice(None))
        self.gap = gaps.mean(0)
        # A random model starts to err before its mean margin reaches zero, and bf16 may hide a break.
        self.noise = NOISE_ALLOWANCE * gaps.std(0) if len(gaps) > 1 else torch.zeros_like(self.gap)
        self.noise += (
            view.logit_error / 4 * (clean_logits[0].amax(1) - clean_logits[0].amin(1)).nan_to_num(0, 0)[:, None]
        )
        self.left = self.gap.clone()
        self.predicted, self.linear_error = torch.zeros_like(self.gap), torch.full_like(self.gap, MOST_ERROR)
        self.tried = torch.zeros_like(self.gap, dtype=torch.bool)
        self.least_error = 0.0
        # A view's own logits cannot be set beside the model's, so it keeps its best points apart.
        self.own = (
            BestSoFar(view, best.images, best.labels, best.threat, best.randomness) if view.has_view_logits else best
        )

    def _margins(self, logits: Tensor, rows: Tensor | slice) -> Tensor:
        class_logits = logits.gather(2, self.classes[rows].expand(len(logits), -1, -1))
        return (self.best.goal.safe_logit(logits, self.best.labels[rows])[..., None] - class_logits).float()

    @property
    def distance(self) -> Tensor:
        """It is zero for a broken image's winning class, and infinite where nothing has been gained."""
        ratio = (self.left - self.noise).clamp_min(0) / (self.gap - self.left).clamp_min(0)
        return ratio.nan_to_num(0, torch.inf)

    def still_robust(self, among: Tensor | bool = True) -> Tensor:
        """Those of these images that are, as a column."""
        return (~self.best.broken & among)[:, None]

    def qualifying(self, stage: Stage, among: Tensor, anyway: Tensor | bool = False) -> Tensor:
        near = (
            (self.distance < stage.within * self.linear_error.clamp_min(self.least_error)) | anyway
        ) & self.still_robust(among)
        return near & (self.left.argsort(1).argsort(1) < stage.classes)

    @property
    def typical_error(self) -> float:
        """The median, over the images' most promising pairs."""
        errors = self.linear_error.gather(1, (self.predicted / self.gap).nan_to_num(0).argmax(1, keepdim=True))
        robust = errors[~self.best.broken]
        return float(robust.median()) if len(robust) else 0.0

    def observe(self, rows: Tensor, points: Tensor) -> None:
        """Enter points that something else found."""
        logits = self.view.at("float32").logits(points, self.best.randomness[rows].fork("observe"), self.draws)
        margins = self._margins(logits, rows).mean(0).nan_to_num(0)
        self.left.scatter_reduce_(0, rows[:, None].expand_as(margins), margins, "amin")

    def estimate(self, among: Tensor, ranks: slice) -> Tensor:
        """Predict the drop of these pairs' margins. Returns each pair's promise: that drop as a share of the margin."""
        best, rows = self.best, self.still_robust(among).nonzero()[:, 0]
        if (classes := self.classes[rows, ranks]).numel():
            draws = best.randomness[rows].fork(self.name, "linear")
            self.predicted[rows, ranks] = self.view.linear_gains(
                best.images[rows], best.labels[rows], classes, best.threat, draws, self.draws
            )
        return (self.predicted / (self.gap - self.noise).clamp_min(1e-30)).nan_to_num(1)

    def search(self, effort: Effort, among: Tensor, tag: str) -> None:
        """Warm up each image's most promising class, then at the others within reach, then restart the nearest."""
        # Most breaks come from the nearest class, and those images need no estimate for the others.
        easy = (self.estimate(among, slice(1)) > 1) & (self.classes == self.classes[:, :1])
        self.warm_up(easy & self.still_robust(among), effort)
        promise = self.estimate(among, slice(1, effort.classes))
        first = torch.zeros_like(self.tried).scatter_(1, promise.argmax(1, keepdim=True), True)
        self.warm_up(first & ~easy & self.still_robust(among), effort)
        reach = 1 + LEAST_REACH + effort.reach * (self.linear_error * first).sum(1, keepdim=True)
        self.warm_up((promise * reach > 1) & ~first & ~easy & self.still_robust(among), effort)
        for place, stage in enumerate(effort.stages):
            self.restart(self.qualifying(stage, among), stage, (tag, place))

    def warm_up(self, wanted: Tensor, effort: Effort) -> None:
        """Take a few whole steps from the clean image, measure the linearisation error, and follow up if near."""
        for rows, ranks in self._pieces(wanted.nonzero()):
            gap, steps = self.gap[rows, ranks], with_momentum([1.0] * effort.warm_up)
            after_one = -gap

            def rule(state: Ascent, step: int, after_one: Tensor = after_one, steps: Rule = steps) -> Tensor:
                if step == 1:
                    after_one[state.rows] = state.value
                return steps(state, step)

            found = self._ascend(self.view, rows, ranks, "glance", rule, effort.warm_up, self.best.images[rows])
            realised = (gap + torch.stack([after_one, found.values])) / self.predicted[rows, ranks]
            self.linear_error[rows, ranks] = (
                ((realised - 1).abs().amax(0) + LEAST_ERROR).nan_to_num(1).clamp_max(MOST_ERROR)
            )
            # Whole steps can overshoot a break that the gradient promised, as after catastrophic overfitting.
            near = self.qualifying(effort.follow, ~self.best.broken, anyway=self.predicted > self.gap)[rows, ranks]
            count = effort.follow.steps
            onward = with_momentum(cosine(1, count))
            self._ascend(self.view, rows[near], ranks[near], "follow", onward, count, found.points[near])

    def restart(self, wanted: Tensor, stage: Stage, tag: object, view: Target | None = None) -> None:
        view, pairs = view or (self.view.at("float32") if stage.float32 else self.view), wanted.nonzero()
        attempts = torch.arange(stage.restarts, device=pairs.device).repeat(len(pairs))
        tries = torch.cat([pairs.repeat_interleave(stage.restarts, 0), attempts[:, None]], 1)
        for rows, ranks, attempt in self._pieces(tries):
            rule = with_momentum(cosine(stage.from_best or 2, stage.steps))
            start = self.own.points[rows] if stage.from_best else None
            if stage.wider:
                start, rule = (
                    self._narrowed(view, rows, ranks, stage, tag, attempt),
                    with_momentum(cosine(1, stage.steps)),
                )
            self._ascend(view, rows, ranks, tag, rule, stage.steps, start, attempt)

    def _narrowed(
        self, view: Target, rows: Tensor, ranks: Tensor, stage: Stage, tag: object, attempt: Tensor
    ) -> Tensor:
        best, classes, images = self.best, self.classes[rows, ranks], self.best.images[rows]
        draws = best.randomness[rows].fork(self.name, tag).vary(classes + attempt * view.classes)

        def probe(points: Tensor, _rows: Tensor, step: int) -> LossAndGradient:
            wanted = best.goal.targeted_margin, best.labels[rows], classes
            return LossAndGradient(*view.gradient(points, *wanted, randomness=draws.fork(step), draws=self.draws))

        points, rule = images + draws.normal(*images.shape[1:]), with_momentum(cosine(2, stage.steps))
        for wider in map(best.threat.scaled, stage.wider):
            points = ascend(
                probe, wider, images, wider.project(points, images), rule, stage.steps, keep_best=False
            ).points
        return best.threat.project(points, images)

    def _pieces(self, work: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """The columns of `work`, in pieces that bound the memory. Cuts fall between images."""
        if len(work):
            rows = work[:, 0].contiguous()
            piece = torch.searchsorted(rows, rows) // max(1, PIXELS_AT_ONCE // self.best.images[0].numel())
            yield from (tuple(part.T) for part in work.split(piece.unique_consecutive(return_counts=True)[1].tolist()))

    def _ascend(
        self,
        view: Target,
        rows: Tensor,
        ranks: Tensor,
        tag: object,
        rule: Rule,
        steps: int,
        start: Tensor | None = None,
        attempt: Tensor | int = 0,
    ) -> BestIterate:
        best, classes = self.best, self.classes[rows, ranks]
        found = ascend_on(
            view,
            best.images[rows],
            best.labels[rows],
            best.threat,
            best.randomness[rows].fork(self.name, tag).vary(classes + attempt * view.classes),
            loss=best.goal.targeted_margin,
            rule=rule,
            steps=steps,
            start=start,
            columns=[classes],
            owners=rows,
            draws=self.draws,
        )
        self.left.view(-1).scatter_reduce_(0, rows * self.left.shape[1] + ranks, -found.values, "amin")
        self.tried[rows, ranks] = True
        if self.own is not best:
            self.own.keep(rows, found.points, found.values)
        if view.randomized or self.own is not best:
            # Only each image's best try is worth the real model's time.
            tries = best_of_each(rows, found.values) if self.own is not best else slice(None)
            best.consider(rows[tries], found.points[tries])
        else:
            best.keep(rows, found.points, found.values)
        return found
