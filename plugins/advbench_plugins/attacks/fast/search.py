"""The order of the fast search: the usual effort, an audit, and more effort if the audit finds a reason."""

import math
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from advbench import InputError, ModelError, Target
from advbench_plugins.attacks.apgd import apgd_rule
from advbench_plugins.attacks.best_so_far import COMPARISON_DRAWS, BestSoFar, standardised_margin
from advbench_plugins.attacks.fast import audit
from advbench_plugins.attacks.fast.effort import (
    AFTER_QUERIES,
    REFINEMENT,
    RUGGED_SQUARE,
    RUGGED_STAGES,
    SMOOTHED,
    SPARSE,
    SQUARE,
    UNDER_NOISE,
    UNTARGETED,
    USUAL,
    WIDE,
    Effort,
)
from advbench_plugins.attacks.fast.found_views import draws_for, moving, usable
from advbench_plugins.attacks.fast.gradient_free import halve_by_square, run_differences, run_square
from advbench_plugins.attacks.fast.halving import Pairs, cosine, with_momentum
from advbench_plugins.attacks.fast.local_search import is_count, search_locally
from advbench_plugins.attacks.views.discovery import Discovery
from advbench_plugins.attacks.views.smoothed import Smoothed

RUGGED, ESCALATED, MASKED, BY_DIFFERENCES = "rugged", "escalated", "masked-gradients", "finite-differences"
FAULTS = {MASKED, "nan-gradients"}
TRUSTED_ERROR, USELESS_ERROR = 0.6, 0.9
RUGGED_ERROR, RUGGED_LEAST_ERROR = 0.24, 0.4
EOT_DRAWS = 10
DISCOVERY_IMAGES = 16
CLEARLY_NEARER = 0.5


class Search:
    """`tables` follow the real model's logits, and `view_tables` a view's own. `found` spares it the discovery.

    A view that fails is dropped. If it was the real model that failed, the judge meets that failure too.
    """

    def __init__(self, best: BestSoFar, target: Target, budget: float, found: dict[str, Target] | None = None) -> None:
        self.best, self.target, self.budget, self.found = best, target, budget, found
        self.effort = (UNDER_NOISE if target.randomized else SPARSE if best.threat.sparse else USUAL).scaled(budget)
        self.draws = max(4, round(EOT_DRAWS * math.sqrt(budget))) * (4 if target.shares_draws else 1)
        self.clean_logits = target.at("float32").logits(best.images, best.randomness.fork("clean"), COMPARISON_DRAWS)
        self.everyone = torch.ones_like(best.broken)
        self.tables: list[Pairs] = []
        self.view_tables: list[Pairs] = []
        self.known = {name: target.views[name] for name in target.searched_views}
        if target.surrogate:
            self.known["surrogate"] = target.through(target.surrogate.model)
        self.is_mended = False
        self._pooled = self._table("pooled", target)

    @cached_property
    def discovery(self) -> Discovery:
        rows = self.best.randomness.fork("discovery").uniform(1)[:, 0].argsort()[:DISCOVERY_IMAGES]
        self.target.charge((discovery := Discovery(self.target.adapted, self.best.images[rows])).passes)
        return discovery

    @property
    def is_suspect(self) -> bool:
        return ESCALATED in self.target.flags or not (self.is_mended or self.discovery.is_plain)

    def run(self) -> None:
        target, flags = self.target, self.target.flags
        for name, view in (self.known | {"model": target}).items():
            self._search(name, view, self.effort)
            target.progress(0.4 * len(self.tables) / (len(self.known) + 1))
        if not len(self.best.robust):
            return
        doubtful = next(slopes := audit.slope_is_off(own := self.tables[-1]))
        # An error that fades with the step may come from a deep network's honest kinks. It escalates, but is no mask.
        if (own.typical_error >= USELESS_ERROR and not self.best.threat.sparse) or (doubtful and next(slopes)):
            flags.add(MASKED)
        # A view whose gradients predict the real model is what escalation would go looking for.
        given = self.tables[: len(target.searched_views)]
        self.is_mended = any(table.typical_error < TRUSTED_ERROR for table in given)
        if (flags & FAULTS or doubtful) and not self.is_mended:
            flags.add(ESCALATED)
        if self.best.threat.sparse:
            self._finish_sparse()
            return
        if ESCALATED not in flags and self.is_suspect:
            self._search_found_views()
        if ESCALATED not in flags and len(self.best.robust):
            leader = self._leader()
            if not target.randomized and (RUGGED in flags or leader.typical_error >= RUGGED_ERROR):
                flags.add(RUGGED)
                self._restart_widely(leader)
            self._audit()
        if ESCALATED not in flags and len(stuck := self._stuck()):
            self._without_gradients(stuck)
        if flags & FAULTS and not self.is_mended:
            flags.add(ESCALATED)
        if ESCALATED in flags and len(self.best.robust):
            self._escalate()

    def _finish_sparse(self) -> None:
        if self.is_suspect:
            self._search_found_views()
        if len(rows := self.best.robust):
            self.pooled().observe(rows, self.best.points[rows])
            search_locally(pairs := self.pooled(), rows, self.budget)
            pairs.least_error = 1
            # A whole number of pixels cannot be narrowed bit by bit.
            for place, stage in enumerate(() if is_count(self.best.threat, self.best.images) else AFTER_QUERIES):
                pairs.restart(
                    pairs.qualifying(stage := stage.scaled(self.budget), self.everyone), stage, ("after", place)
                )

    def _table(self, name: str, view: Target) -> Pairs:
        best, draws, logits = self.best, self.draws, self.clean_logits
        if view.has_view_logits:
            draws = draws_for(view, draws)
            logits = view.at("float32").logits(best.images, best.randomness.fork("clean"), 2 * draws)
        return Pairs(best, view, name, logits, WIDE.scaled(self.budget).classes, draws)

    def _search(self, name: str, view: Target, effort: Effort) -> None:
        tables = self.view_tables if view.has_view_logits else self.tables
        tables.append(self._table(name, view))
        before = self.best.values.clamp_min(0)
        tables[-1].search(effort, self.everyone, "usual")
        self.target.found_by[name] += int(((self.best.values > 0) & (before == 0)).sum())

    def _search_found_views(self) -> None:
        """A model that they break clearly more often than its own gradients did was masking those."""
        if self.found is None:
            proposals = self.discovery.traced() | self.discovery.inner()
            if ESCALATED in self.target.flags:
                proposals |= self.discovery.softened()
            self.found = moving(self.best, usable(self.target, proposals), self.draws)
        before = int((self.best.values > 0).sum())
        # Steps in the model's own logits may have hidden what a given view gained.
        given = {name: view.with_view_logits() for name, view in self.known.items() if ESCALATED in self.target.flags}
        for name, view in (self.found | given).items():
            if len(self.best.robust) and name not in (table.name for table in self.view_tables):
                with suppress(ModelError):
                    self._search(name, view, self.effort)
        gained = int((self.best.values > 0).sum()) - before
        if gained > max(1, 0.01 * len(self.best.images)) and ESCALATED not in self.target.flags:
            self.target.flags.update((MASKED, ESCALATED))
            self.found = None

    def _leader(self) -> Pairs:
        """The view that has removed the largest share of the margins that are left."""
        shares = [(1 / (1 + table.distance[self.best.robust].amin(1))).sum() for table in self.tables]
        return self.tables[int(torch.stack(shares).argmax())]

    def _restart_widely(self, table: Pairs) -> None:
        """On a rugged model, a pair that looked straight may have a better basin elsewhere, or one gradients miss."""
        table.least_error = RUGGED_LEAST_ERROR
        for place, stage in enumerate(stage.scaled(self.budget) for stage in RUGGED_STAGES):
            table.restart(table.qualifying(stage, self.everyone), stage, (RUGGED, place))
        for place, stage in enumerate(stage.scaled(self.budget) for stage in RUGGED_SQUARE):
            near = table.still_robust(table.distance.amin(1) < stage.within)
            run_square(table, near.nonzero()[:, 0], stage, (RUGGED, place), from_best=True)

    def pooled(self) -> Pairs:
        """The best that anything has done on each pair, to go on from with the leading view."""
        pooled, leader = self._pooled, self._leader()
        pooled.left = torch.stack([table.left for table in (pooled, *self.tables)]).amin(0)
        if pooled.view is not leader.view or not pooled.tried.any():
            pooled.view, pooled.predicted = leader.view, leader.predicted
            pooled.tried, pooled.linear_error = leader.tried.clone(), leader.linear_error.clone()
        return pooled

    def _audit(self) -> None:
        pairs, flags = self.pooled(), self.target.flags
        rows = audit.sample_of_survivors(pairs, self.budget)
        if audit.longer_search_surprises(pairs, rows, self.effort):
            flags.add(ESCALATED)
        stage, times = (
            (audit.RUGGED_OTHER_GRADIENTS, audit.RUGGED_SAMPLE) if RUGGED in flags else (audit.OTHER_GRADIENTS, 1)
        )
        more = audit.sample_of_survivors(pairs, self.budget, times) if times > 1 else rows
        for softened, copies, _ in self.discovery.softened().values():
            with suppress(InputError):
                if audit.other_gradients_surprise(
                    pairs, more, self.target.at("plain").through(softened, copies), stage
                ):
                    flags |= {MASKED, ESCALATED}
        if not self.target.randomized and audit.square_surprises(pairs, rows):
            flags |= {MASKED, ESCALATED}

    def _stuck(self) -> Tensor:
        """The images on which no gradient has gained anything."""
        pairs = self.pooled()
        return pairs.still_robust(pairs.distance.amin(1).isinf()).nonzero()[:, 0]

    def _has_scores(self) -> bool:
        """Whether the real model's logits tell how near a point is. Labels and counts of votes take few values."""
        best, rows, target = self.best, self.best.robust[:32], self.target.at("float32")
        draws = best.randomness[rows].fork("scores")
        points = best.images[rows], best.points[rows], best.threat.sample(best.images[rows], draws)
        margins = torch.stack([best.goal.margin(target.logits(each, draws, 1), best.labels[rows]) for each in points])
        moves = (margins != margins[0]).any(0).double().mean() > 0.5
        return bool(moves and len(margins.unique()) > min(len(rows), 8))

    def _escalate(self) -> None:
        target, best = self.target, self.best
        self._search_found_views()
        target.progress(0.6)
        if has_scores := self._has_scores():
            with suppress(ModelError):
                smoothed = target.through(Smoothed(target.adapted, best.threat))
                self._search("smoothed", smoothed, SMOOTHED.scaled(self.budget))
        if not target.randomized:
            tables = [table for table in self.tables if table.name != "smoothed"]
            nearest, places = torch.stack([table.distance.amin(1) for table in tables]).min(0)
            for table in self.view_tables[:1]:
                # Where nothing was cut, a found view is dear and adds little, unless it has done clearly better.
                ahead = table.distance.amin(1) < CLEARLY_NEARER * nearest
                with suppress(ModelError):
                    self._widen(table, ahead if self.discovery.is_plain else self.everyone)
            for place, table in enumerate(tables):
                self._widen(table, (places == place) & nearest.isfinite())
        target.progress(0.75)
        if has_scores and len(rows := best.robust):
            self.pooled().observe(rows, best.points[rows])
            self._without_gradients(rows)

    def _widen(self, table: Pairs, among: Tensor) -> None:
        """Distances have proved unreliable, so every image gets an untargeted APGD before any is passed over."""
        rows, steps = table.still_robust(among).nonzero()[:, 0], UNTARGETED.scaled(self.budget).steps
        if len(rows):
            table.least_error, loss = RUGGED_LEAST_ERROR, self.best.goal.cross_entropy
            found = self.best.ascend(rows, "untargeted", table.view, loss=loss, rule=apgd_rule(steps), steps=steps)
            table.observe(rows, found.points)
            table.search(WIDE.scaled(self.budget), among, "wide")

    def _without_gradients(self, rows: Tensor) -> None:
        pairs, best, flags = self.pooled(), self.best, self.target.flags
        if BY_DIFFERENCES not in flags and len(best.robust):
            sample = audit.sample_of_survivors(pairs, self.budget)
            if audit.surprises(pairs, sample, lambda: run_differences(pairs, sample, (math.inf,))):
                flags |= {BY_DIFFERENCES, MASKED}
        if BY_DIFFERENCES in flags:
            run_differences(pairs, rows)
        if not self.target.randomized:
            halve_by_square(pairs, rows, [stage.scaled(self.budget) for stage in SQUARE])

    def refine(self) -> None:
        """Raise a random model's chance of an error, which depends on the margin's spread as well as its mean."""
        stage, best = REFINEMENT.scaled(self.budget), self.best
        for table in self.tables:
            rows = table.qualifying(stage, self.everyone).any(1).nonzero()[:, 0]
            best.ascend(
                rows,
                ("polish", table.name),
                table.view,
                loss=partial(standardised_margin, best.goal),
                rule=with_momentum(cosine(0.5, stage.steps)),
                steps=stage.steps,
                start=best.points[rows],
                draws=2 * self.draws,
            )
