"""The order of the fast search: the usual effort, an audit, and more effort if the audit finds a reason."""

import math
from functools import partial

import torch
from torch import Tensor

from advbench import Attack, Randomness, Target, Threat, require
from advbench_plugins.attacks.apgd import apgd_rule
from advbench_plugins.attacks.best_so_far import COMPARISON_DRAWS, BestSoFar, standardised_margin
from advbench_plugins.attacks.fast import audit
from advbench_plugins.attacks.fast.effort import (
    REFINEMENT,
    RUGGED_SQUARE,
    RUGGED_STAGES,
    SQUARE,
    UNDER_NOISE,
    UNTARGETED,
    USUAL,
    WIDE,
    Effort,
)
from advbench_plugins.attacks.fast.gradient_free import halve_by_square, run_differences, run_square
from advbench_plugins.attacks.fast.halving import Pairs, cosine, with_momentum
from advbench_plugins.attacks.fast.views import Bypass, Smoothed, Softened

RUGGED, ESCALATED, MASKED, BY_DIFFERENCES = "rugged", "escalated", "masked-gradients", "finite-differences"
FAULTS = {MASKED, "nan-gradients"}
TRUSTED_ERROR, USELESS_ERROR = 0.6, 0.9
RUGGED_ERROR, RUGGED_LEAST_ERROR = 0.24, 0.4
EOT_DRAWS = 10


class Fast(Attack):
    """A budgeted search on the model and each view. It audits itself, and escalates when gradients mislead."""

    name = "fast"
    ranks = True
    escalates = True
    chunk_size = 1000
    budget: float = 1.0

    def __post_init__(self) -> None:
        require(0 < self.budget <= 100, f"fast.budget must be above 0 and at most 100, not {self.budget}.")

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        search = _Search(BestSoFar(target, images, labels, threat, randomness), target, self.budget)
        search.run()
        return search.best.points


class _Search:
    def __init__(self, best: BestSoFar, target: Target, budget: float) -> None:
        self.best, self.target, self.budget = best, target, budget
        self.effort = (UNDER_NOISE if target.randomized else USUAL).scaled(budget)
        self.draws = max(4, round(EOT_DRAWS * math.sqrt(budget)))
        self.clean_logits = target.at("float32").logits(best.images, best.randomness.fork("clean"), COMPARISON_DRAWS)
        self.everyone = torch.ones_like(best.broken)
        self.tables: list[Pairs] = []

    def run(self) -> None:
        target = self.target
        known = {name: target.views[name] for name in target.searched_views}
        if target.surrogate:
            known["surrogate"] = target.through(target.surrogate.model)
        for name, view in (known | {"model": target}).items():
            self._search(name, view, self.effort)
            target.progress(0.5 * len(self.tables) / (len(known) + 1))
        if not len(self.best.robust):
            return
        own = self.tables[-1]
        doubtful = next(slopes := audit.slope_is_off(own))
        # An error that fades with the step may come from a deep network's honest kinks. It escalates, but is no mask.
        if own.typical_error >= USELESS_ERROR or (doubtful and next(slopes)):
            target.flags.add(MASKED)
        # A view whose gradients predict the real model is what escalation would go looking for.
        mended = any(table.typical_error < TRUSTED_ERROR for table in self.tables[: len(target.searched_views)])
        if (target.flags & FAULTS or doubtful) and not mended:
            target.flags.add(ESCALATED)
        if ESCALATED not in target.flags:
            leader = self._leader()
            if not target.randomized and (RUGGED in target.flags or leader.typical_error >= RUGGED_ERROR):
                target.flags.add(RUGGED)
                self._restart_widely(leader)
            self._audit()
        if len(self.best.robust) and ESCALATED in target.flags:
            self._escalate()
        elif len(stuck := self._stuck()):
            self._without_gradients(stuck)
        if target.randomized:
            self._refine()

    def _table(self, name: str, view: Target) -> Pairs:
        return Pairs(self.best, view, name, self.clean_logits, WIDE.scaled(self.budget).classes, self.draws)

    def _search(self, name: str, view: Target, effort: Effort) -> None:
        self.tables.append(self._table(name, view))
        self.tables[-1].search(effort, self.everyone, "usual")

    def _leader(self) -> Pairs:
        """The view that has removed the largest share of the margins."""
        shares = [(1 / (1 + table.distance.amin(1))).sum() for table in self.tables]
        return self.tables[int(torch.stack(shares).argmax())]

    def _restart_widely(self, table: Pairs) -> None:
        """On a rugged model, a pair that looked straight may have a better basin elsewhere, or one gradients miss."""
        table.least_error = RUGGED_LEAST_ERROR
        for place, stage in enumerate(stage.scaled(self.budget) for stage in RUGGED_STAGES):
            table.restart(table.qualifying(stage, self.everyone), stage, (RUGGED, place))
        for place, stage in enumerate(stage.scaled(self.budget) for stage in RUGGED_SQUARE):
            near = table.still_robust(table.distance.amin(1) < stage.within)
            run_square(table, near.nonzero()[:, 0], stage, (RUGGED, place), from_best=True)

    def _pooled(self) -> Pairs:
        """The best that any view has done on each pair, to go on from with the leading view."""
        leader = self._leader()
        pooled = self._table("pooled", leader.view)
        pooled.left = torch.stack([table.left for table in self.tables]).amin(0)
        pooled.tried, pooled.predicted, pooled.linear_error = (
            leader.tried.clone(),
            leader.predicted,
            leader.linear_error.clone(),
        )
        return pooled

    def _general_views(self, target: Target) -> dict[str, Target]:
        model = target.model
        return {"bypass": target.through(Bypass(model, target.classes)), "softened": target.through(Softened(model))}

    def _audit(self) -> None:
        pairs, flags = self._pooled(), self.target.flags
        rows = audit.sample_of_survivors(pairs, self.budget)
        if audit.longer_search_surprises(pairs, rows, self.effort):
            flags.add(ESCALATED)
        views = self._general_views(self.target.at("plain")).values()
        if audit.other_gradients_surprise(pairs, rows, views):
            flags |= {MASKED, ESCALATED}
        if not self.target.randomized and audit.square_surprises(pairs, rows):
            flags |= {MASKED, ESCALATED}

    def _stuck(self) -> Tensor:
        """The images on which no gradient has gained anything."""
        pairs = self._pooled()
        return pairs.still_robust(pairs.distance.amin(1).isinf()).nonzero()[:, 0]

    def _escalate(self) -> None:
        target, best = self.target, self.best
        for name, view in self._general_views(target).items():
            self._search(name, view, self.effort)
        self._search("smoothed", target.through(Smoothed(target.model, best.threat)), UNDER_NOISE.scaled(self.budget))
        if not target.randomized:
            distances = torch.stack([table.distance.amin(1) for table in self.tables[:-1]])
            for place, table in enumerate(self.tables[:-1]):
                self._widen(table, distances.argmin(0) == place)
        target.progress(0.75)
        self._without_gradients(best.robust)

    def _widen(self, table: Pairs, among: Tensor) -> None:
        """Distances have proved unreliable, so every image gets an untargeted APGD before any is passed over."""
        rows, steps = table.still_robust(among).nonzero()[:, 0], UNTARGETED.scaled(self.budget).steps
        if len(rows):
            table.least_error = RUGGED_LEAST_ERROR
            found = self.best.ascend(
                rows, "untargeted", table.view, loss=self.best.goal.cross_entropy, rule=apgd_rule(steps), steps=steps
            )
            table.observe(rows, found.points)
            table.search(WIDE.scaled(self.budget), among, "wide")

    def _without_gradients(self, rows: Tensor) -> None:
        pairs, best, flags = self._pooled(), self.best, self.target.flags
        if BY_DIFFERENCES not in flags and len(best.robust):
            sample = audit.sample_of_survivors(pairs, self.budget)
            if audit.surprises(pairs, sample, lambda: run_differences(pairs, sample, (math.inf,))):
                flags |= {BY_DIFFERENCES, MASKED}
        if BY_DIFFERENCES in flags:
            run_differences(pairs, rows)
        if not self.target.randomized:
            halve_by_square(pairs, rows, [stage.scaled(self.budget) for stage in SQUARE])

    def _refine(self) -> None:
        """Raise the chance of an error, which depends on the margin's spread as well as its mean."""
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
