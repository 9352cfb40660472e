"""The fast search, and a test that it has a grip on any model that gives it cause for doubt."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from advbench import Attack, Randomness, Target, Threat, require
from advbench_plugins.attacks.best_so_far import COMPARISON_DRAWS, BestSoFar
from advbench_plugins.attacks.fast import audit, grip
from advbench_plugins.attacks.fast.search import ESCALATED, MASKED, Search
from advbench_plugins.attacks.labels_only import Rays
from advbench_plugins.threats.linf import Linf

BY_LABELS = "labels-only"
GRIP_THREAT = Linf(4 / 255)


class Fast(Attack):
    """A budgeted search on the model and each view. It audits itself, and escalates when gradients mislead."""

    name = "fast"
    follows_goal = True
    version = 2
    ranks = True
    escalates = True
    chunk_size = 1000
    budget: float = 1.0

    def __post_init__(self) -> None:
        require(0 < self.budget <= 100, f"fast.budget must be above 0 and at most 100, not {self.budget}.")

    def __call__(
        self,
        target: Target,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        randomness: Randomness,
        start: Tensor | None = None,
    ) -> Tensor:
        # Noise in comparing two points costs a random model's figure as much as a short search does.
        draws = COMPARISON_DRAWS * (8 if target.shares_draws else 1)
        best = BestSoFar(target, images, labels, threat, randomness, draws)
        if start is not None:
            best.consider(best.robust, start)
        search = Search(best, target, self.budget)
        search.run()
        if search.is_suspect and len(best.robust):
            self._check_grip(search)
        if target.randomized:
            search.refine()
        return best.points

    def _check_grip(self, search: Search) -> None:
        best, target = search.best, search.target

        def on_planted(planted: BestSoFar) -> None:
            quiet = replace(target, flags=set(target.flags), found_by=Counter(), progress=lambda _fraction: None)
            Search(planted, quiet, 1, search.found).run()

        sample = audit.sample_of_survivors(search.pooled(), 4 * self.budget)
        if not Rays.can_serve(best.threat):
            # No search on labels serves this threat. Grip is a matter of the model, so it is tested under another.
            other = BestSoFar(target, best.images[sample], best.labels[sample], GRIP_THREAT, best.randomness[sample])
            on_planted(other)
            if not grip.has_grip(other, target, torch.arange(len(sample), device=sample.device), on_planted):
                target.flags.update((MASKED, ESCALATED, "unreliable"))
        elif BY_LABELS in target.flags or not grip.has_grip(best, target, sample, on_planted):
            target.flags.update((BY_LABELS, MASKED, ESCALATED))
            if not grip.is_settled_by_labels(best, target, self.budget):
                target.flags.add("unreliable")
