"""The smallest break of each image: the fast search's steps, in a ball that shrinks or grows to meet the boundary."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advbench import Attack, ModelError, Randomness, Target, Threat, per_image
from advbench_plugins.attacks.best_so_far import best_of_each
from advbench_plugins.attacks.fast.attack import Fast
from advbench_plugins.attacks.fast.found_views import MOST_VIEWS, usable
from advbench_plugins.attacks.fast.halving import PIXELS_AT_ONCE, cosine
from advbench_plugins.attacks.fast.local_search import is_count
from advbench_plugins.attacks.fast.search import DISCOVERY_IMAGES, ESCALATED
from advbench_plugins.attacks.views.discovery import Discovery
from advbench_plugins.threats.patch import Patch

CLASSES = 9
ROUNDS = ((2.0, 9, 4, 1.0), (1.3, 3, 12, 1.0), (1.08, 2, 40, 0.7))
"""Pairs within this factor of an image's nearest, at most so many, take so many steps from a first of this size."""
CLEAR_LEAD = 3e-5
"""A break must lead by this share of the largest logit, so that other kernels' rounding cannot undo it."""
HALVINGS = 6
AUDITED, AUDITED_AT, MOST_SURPRISES = 8, 0.9, 2
MOST_UNBROKEN = 0.05
RUNG = 0.88
BY_RUNGS = "radius-by-radius"


class Radius(Attack):
    """Each image's smallest break. If `fast` does clearly better on a sample, views are tried, then `fast`."""

    name = "radius"
    minimal = True
    follows_goal = True
    escalates = True
    chunk_size = 1000

    def serves(self, threat: Threat) -> bool:
        return not isinstance(threat, Patch)

    def applies(self, target: Target) -> bool:
        """A random model has no sharp boundary."""
        return not target.randomized

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        breaks = Breaks(target.at("float32"), images, labels, threat, randomness)
        for view in (target, *(target.views[name] for name in target.searched_views)):
            breaks.follow_gradients(view.at("float32"))
        if ESCALATED not in target.flags and breaks.is_surprised():
            target.flags.add(ESCALATED)
        if ESCALATED in target.flags:
            breaks.follow_found_views()
            if BY_RUNGS not in target.flags and breaks.is_surprised():
                target.flags.add(BY_RUNGS)
        breaks.descend_by_rungs(breaks.sizes.isinf() | (BY_RUNGS in target.flags))
        return breaks.points


class Breaks:
    """`points` are the smallest breaks so far, and `sizes` theirs. An image with none has itself, and infinity."""

    def __init__(self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness) -> None:
        self.target, self.images, self.labels, self.threat, self.randomness = target, images, labels, threat, randomness
        self.points, self.sizes = images.clone(), torch.full((len(images),), torch.inf, device=images.device)
        self.largest = float(threat.size(torch.ones_like(images[:1])).nan_to_num(posinf=1))
        self.is_count = is_count(threat, images)

    def _within(self, radii: Any) -> Threat:
        """The threat at one radius, or with a tensor at one for each row."""
        eps: Any = radii if isinstance(radii, float) else per_image(radii)
        return replace(self.threat, eps=eps, eight_bit=False)

    def _offer(self, rows: Tensor, points: Tensor, logits: Tensor) -> Tensor:
        """Keep the points that are smaller breaks, and return which are breaks at all."""
        is_break = self.target.goal.margin(logits, self.labels[rows]) > CLEAR_LEAD * logits[0].abs().amax(1)
        sizes = self.threat.size(points - self.images[rows]).masked_fill(~is_break, torch.inf)
        best = best_of_each(rows, -sizes)
        best = best[sizes[best] < self.sizes[rows[best]]]
        self.points[rows[best]], self.sizes[rows[best]] = points[best], sizes[best]
        return is_break

    def _snapped(self, rows: Tensor, points: Tensor) -> Tensor:
        return self.threat.snap(points, self.images[rows])

    def follow_gradients(self, view: Target) -> None:
        """Successive halving over pairs of an image and a class, by the radius at which each would break."""
        images, labels, goal = self.images, self.labels, self.target.goal
        logits = self.target.logits(images)
        classes = goal.nearest_classes(logits, labels, CLASSES)
        gaps = goal.safe_logit(logits, labels)[0, :, None] - logits[0].gather(1, classes)
        unit = 1.0 if self.threat.sparse else 1e-3
        gains = view.linear_gains(images, labels, classes, self._within(unit), self.randomness, 1)
        radii = (unit * gaps / gains).nan_to_num(self.largest).clamp(unit if self.is_count else 1e-7, self.largest / 4)
        pairs = torch.ones_like(classes, dtype=torch.bool).nonzero()
        radii, points = radii.flatten().float(), None
        for number, (factor, most, steps, first) in enumerate(ROUNDS):
            table = torch.full_like(gaps, torch.inf, dtype=torch.float32).index_put_(tuple(pairs.T), radii)
            near = (table <= factor * table.amin(1, keepdim=True)) & (table.argsort(1).argsort(1) < most)
            pairs, radii = pairs[kept := near[tuple(pairs.T)]], radii[kept]
            points = images[pairs[:, 0]] if points is None else points[kept]
            for part in torch.arange(len(pairs), device=pairs.device).split(
                max(1, PIXELS_AT_ONCE // images[0].numel())
            ):
                rows, wanted = pairs[part, 0], classes[tuple(pairs[part].T)]
                points[part], radii[part] = self._walk(
                    view, rows, wanted, points[part], radii[part], cosine(first, steps)
                )
            self.target.progress((number + 1) / (len(ROUNDS) + 1))
        assert points is not None
        self._push_through(pairs[:, 0], points)
        self._pull_back(self.sizes.isfinite().nonzero()[:, 0], 0.98)

    def follow_found_views(self) -> None:
        self.target.charge((discovery := Discovery(self.target.adapted, self.images[:DISCOVERY_IMAGES])).passes)
        for view in list(usable(self.target, discovery.traced() | discovery.softened()).values())[:MOST_VIEWS]:
            with suppress(ModelError):
                self.follow_gradients(replace(view, has_view_logits=False).at("float32"))

    def _walk(
        self, view: Target, rows: Tensor, classes: Tensor, points: Tensor, radii: Tensor, sizes: list[float]
    ) -> tuple[Tensor, Tensor]:
        """After each step, Newton's method moves the radius to where the margin would be zero."""
        images, labels, goal = self.images[rows], self.labels[rows], self.target.goal
        memory: dict[str, Tensor] = {}
        nearest = torch.full_like(radii, torch.inf)
        for size in sizes:
            logits, gradient = view.gradient(
                shown := self._snapped(rows, points), goal.targeted_margin, labels, classes
            )
            self._offer(rows, shown, logits)
            change, lead = points - images, goal.targeted_margin(logits, labels, classes).float()
            gain = self._within(radii).around(images).linear_gain()(gradient)
            if (moved := change.flatten(1).any(1)).any():
                aim = 2 * CLEAR_LEAD * logits[0].abs().amax(1)
                factor = (1 + (aim - lead) / gain).nan_to_num(2).clamp(0.5, 2).where(moved, 1)
                nearest = torch.minimum(nearest, (radii * factor).where(moved, torch.inf))
                ceiling = self.sizes[rows] - 1 if self.is_count else self.sizes[rows]
                new = torch.minimum(radii * factor, ceiling.clamp_max(self.largest)).clamp_min(float(self.is_count))
                points, radii = torch.addcmul(images, change, per_image(new / radii)), new
            ball = self._within(radii).around(images)
            points = ball.project_(ball.advance(points, gradient, size, memory))
        return points, nearest.where(nearest.isfinite(), radii).clamp(float(self.is_count), self.largest)

    def _try(self, rows: Tensor, points: Tensor) -> Tensor:
        points = self._snapped(rows, points.clamp(0, 1))
        return self._offer(rows, points, self.target.logits(points))

    def _push_through(self, rows: Tensor, points: Tensor) -> None:
        """A walk may end a hair short of the boundary."""
        sizes = self.threat.size(change := points - self.images[rows])
        for factor in () if self.is_count else (1.001, 1.01, 1.1, 1.5):
            if len(short := (factor * sizes < self.sizes[rows]).nonzero()[:, 0]):
                self._try(rows[short], self.images[rows[short]] + factor * change[short])

    def _pull_back(self, rows: Tensor, least: float) -> None:
        """Bisect between each break and this share of it."""
        change = self.points[rows] - self.images[rows]
        low, high = torch.full_like(self.sizes[rows], least), torch.ones_like(self.sizes[rows])
        for _ in range(0 if self.is_count or not len(rows) else HALVINGS):
            is_break = self._try(rows, self.images[rows] + per_image(middle := (low + high) / 2) * change)
            low, high = torch.where(is_break, low, middle), torch.where(is_break, middle, high)

    def _attack(self, rows: Tensor, radius: float) -> Tensor:
        """`fast` at one radius. Returns which of the rows it broke."""
        images, labels, target = (
            self.images[rows],
            self.labels[rows],
            replace(self.target, progress=lambda _fraction: None),
        )
        threat = replace(self.threat, eps=radius)
        points = Fast()(
            target.at("bf16"), images, labels, threat, self.randomness[rows], threat.project(self.points[rows], images)
        )
        points = self._snapped(rows, points)
        is_break = target.broken(points, labels, target.logits(points))
        won = rows[is_break]
        self.points[won], self.sizes[won] = points[is_break], self.threat.size(points[is_break] - images[is_break])
        return is_break

    def _rung_below(self, radius: float, share: float) -> float:
        return float(min(math.floor(share * radius + 0.5), radius - 1)) if self.is_count else share * radius

    def is_surprised(self) -> bool:
        """Whether `fast` breaks several of the images just above the median, well inside their radii."""
        ordered = self.sizes.argsort(stable=True)
        if self.sizes.isinf().double().mean() > MOST_UNBROKEN:
            return True
        rows = ordered[len(ordered) // 2 :][:AUDITED]
        radius = self._rung_below(float(self.sizes[rows[0]]), AUDITED_AT)
        return radius > 0 and int(self._attack(rows, radius).sum()) > min(MOST_SURPRISES, len(rows) // 2)

    def descend_by_rungs(self, among: Tensor) -> None:
        """At ever smaller radii, attack each of these images whose break lies above, until it has withstood one."""
        is_open, radius = among.clone(), min(self.largest, float(self.sizes.max()))
        while is_open.any() and (radius := self._rung_below(radius, RUNG)) > 1e-6:
            if len(rows := (is_open & (self.sizes > radius)).nonzero()[:, 0]):
                is_open[rows] = is_break = self._attack(rows, radius)
                self._pull_back(rows[is_break], 0)
