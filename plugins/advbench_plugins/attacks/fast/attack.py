"""The order of the fast search: the usual effort, an audit, and more effort if the audit finds a reason."""

import math

import torch
from torch import Tensor

from advbench import Attack, Randomness, Target, Threat, cross_entropy, require
from advbench_plugins.attacks.apgd import apgd_rule
from advbench_plugins.attacks.fast import audit
from advbench_plugins.attacks.fast.effort import (
    POLISH,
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
from advbench_plugins.attacks.fast.stand_ins import Bypass, Smoothed, Softened
from advbench_plugins.attacks.hunt import COMPARISON_DRAWS, Hunt, standardised_margin

RUGGED, ESCALATED, MASKED, BY_DIFFERENCES = "rugged", "escalated", "masked-gradients", "finite-differences"
FAULTS = {MASKED, "nan-gradients"}
TRUSTED_BEND, USELESS_BEND = 0.6, 0.9
RUGGED_BEND, RUGGED_LEAST_BEND = 0.24, 0.4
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
        search = _Search(Hunt(target, images, labels, threat, randomness), target, self.budget)
        search.run()
        return search.hunt.points


class _Search:
    def __init__(self, hunt: Hunt, target: Target, budget: float) -> None:
        self.hunt, self.target, self.budget = hunt, target, budget
        self.effort = (UNDER_NOISE if target.randomized else USUAL).scaled(budget)
        self.draws = max(4, round(EOT_DRAWS * math.sqrt(budget)))
        self.clean_logits = target.at("precise").logits(hunt.images, hunt.randomness.fork("clean"), COMPARISON_DRAWS)
        self.everyone = torch.ones_like(hunt.broken)
        self.tables: list[Pairs] = []

    def run(self) -> None:
        target = self.target
        known = {name: target.views[name] for name in target.searched_views}
        if target.surrogate:
            known["surrogate"] = target.through(target.surrogate.model)
        for name, route in (known | {"model": target}).items():
            self._search(name, route, self.effort)
            target.progress(0.5 * len(self.tables) / (len(known) + 1))
        if not len(self.hunt.standing):
            return
        own = self.tables[-1]
        doubtful = audit.slope_is_off(own)
        # An error that fades with the step may come from a deep network's honest kinks. It escalates, but is no mask.
        if own.typical_bend >= USELESS_BEND or (doubtful and audit.slope_is_off(own, 0.1)):
            target.flags.add(MASKED)
        # A view whose gradients predict the real model is what escalation would go looking for.
        mended = any(table.typical_bend < TRUSTED_BEND for table in self.tables[: len(target.searched_views)])
        if (target.flags & FAULTS or doubtful) and not mended:
            target.flags.add(ESCALATED)
        if ESCALATED not in target.flags:
            if not target.randomized and (RUGGED in target.flags or self._leader().typical_bend >= RUGGED_BEND):
                target.flags.add(RUGGED)
                self._comb(self._leader())
            self._audit()
        if len(self.hunt.standing) and ESCALATED in target.flags:
            self._escalate()
        elif len(stuck := self._stuck()):
            self._without_gradients(stuck)
        if target.randomized:
            self._polish()

    def _table(self, name: str, route: Target) -> Pairs:
        return Pairs(self.hunt, route, name, self.clean_logits, WIDE.scaled(self.budget).rivals, self.draws)

    def _search(self, name: str, route: Target, effort: Effort) -> None:
        self.tables.append(self._table(name, route))
        self.tables[-1].search(effort, self.everyone, "usual")

    def _leader(self) -> Pairs:
        """The route that has removed the largest share of the margins."""
        shares = [(1 / (1 + table.distance.amin(1))).sum() for table in self.tables]
        return self.tables[int(torch.stack(shares).argmax())]

    def _comb(self, table: Pairs) -> None:
        """On a rugged model, a pair that looked straight may have a better basin elsewhere, or one gradients miss."""
        table.least_bend = RUGGED_LEAST_BEND
        for place, stage in enumerate(stage.scaled(self.budget) for stage in RUGGED_STAGES):
            table.restart(table.qualifying(stage, self.everyone), stage, (RUGGED, place))
        for place, stage in enumerate(stage.scaled(self.budget) for stage in RUGGED_SQUARE):
            near = (table.distance.amin(1) < stage.within) & ~self.hunt.broken
            run_square(table, near.nonzero()[:, 0], stage, (RUGGED, place), from_best=True)

    def _pooled(self) -> Pairs:
        """The best that any route has done on each pair, to go on from with the leading route."""
        leader = self._leader()
        pooled = self._table("pooled", leader.route)
        pooled.left = torch.stack([table.left for table in self.tables]).amin(0)
        pooled.tried, pooled.predicted, pooled.bend = leader.tried.clone(), leader.predicted, leader.bend.clone()
        return pooled

    def _stand_ins(self, target: Target) -> dict[str, Target]:
        model = target.model
        return {"bypass": target.through(Bypass(model, target.classes)), "softened": target.through(Softened(model))}

    def _audit(self) -> None:
        pairs, flags = self._pooled(), self.target.flags
        rows = audit.sample_of_survivors(pairs, self.budget)
        if audit.longer_search_surprises(pairs, rows, self.effort):
            flags.add(ESCALATED)
        stand_ins = self._stand_ins(self.target.at("plain")).values()
        if audit.other_gradients_surprise(pairs, rows, stand_ins):
            flags |= {MASKED, ESCALATED}
        if not self.target.randomized and audit.square_surprises(pairs, rows):
            flags |= {MASKED, ESCALATED}

    def _stuck(self) -> Tensor:
        """The images on which no gradient has gained anything."""
        return (self._pooled().distance.amin(1).isinf() & ~self.hunt.broken).nonzero()[:, 0]

    def _escalate(self) -> None:
        target, hunt = self.target, self.hunt
        for name, route in self._stand_ins(target).items():
            self._search(name, route, self.effort)
        self._search("smoothed", target.through(Smoothed(target.model, hunt.threat)), UNDER_NOISE.scaled(self.budget))
        if not target.randomized:
            distances = torch.stack([table.distance.amin(1) for table in self.tables[:-1]])
            for place, table in enumerate(self.tables[:-1]):
                self._widen(table, distances.argmin(0) == place)
        target.progress(0.75)
        self._without_gradients(hunt.standing)

    def _widen(self, table: Pairs, among: Tensor) -> None:
        """Distances have proved unreliable, so every image gets an untargeted APGD before any is passed over."""
        rows, steps = (among & ~self.hunt.broken).nonzero()[:, 0], UNTARGETED.scaled(self.budget).steps
        if len(rows):
            table.least_bend = RUGGED_LEAST_BEND
            peak = self.hunt.climb(
                rows, "untargeted", table.route, loss=cross_entropy, rule=apgd_rule(steps), steps=steps
            )
            table.observe(rows, peak.points)
            table.search(WIDE.scaled(self.budget), among, "wide")

    def _without_gradients(self, rows: Tensor) -> None:
        pairs, hunt, flags = self._pooled(), self.hunt, self.target.flags
        if BY_DIFFERENCES not in flags and len(hunt.standing):
            sample = audit.sample_of_survivors(pairs, self.budget)
            if audit.surprises(pairs, sample, lambda: run_differences(pairs, sample, (math.inf,))):
                flags |= {BY_DIFFERENCES, MASKED}
        if BY_DIFFERENCES in flags:
            run_differences(pairs, rows)
        if not self.target.randomized:
            halve_by_square(pairs, rows, [stage.scaled(self.budget) for stage in SQUARE])

    def _polish(self) -> None:
        """Raise the chance of an error, which depends on the margin's spread as well as its mean."""
        stage, hunt = POLISH.scaled(self.budget), self.hunt
        for table in self.tables:
            rows = table.qualifying(stage, self.everyone).any(1).nonzero()[:, 0]
            hunt.climb(
                rows,
                ("polish", table.name),
                table.route,
                loss=standardised_margin,
                rule=with_momentum(cosine(0.5, stage.steps)),
                steps=stage.steps,
                start=hunt.points[rows],
                draws=2 * self.draws,
            )
