"""Of the views that discovery proposes, keep those that move the real model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from advbench import InputError, ModelError, Target, Threat, ascend_on, predict
from advbench_plugins.attacks.best_so_far import BestSoFar
from advbench_plugins.attacks.fast.halving import cosine, with_momentum
from advbench_plugins.attacks.views.discovery import Proposal

TRIAL_IMAGES, TRIAL_STEPS = 24, 6
TRIAL_RADII = (1, 4)
MOST_VIEWS = 3


def usable(target: Target, proposals: Mapping[str, Proposal]) -> dict[str, Target]:
    """A view that looks into the model as it runs gets no speed-up, since those are other modules."""
    views = {}
    for name, (module, copies, looks_inside) in proposals.items():
        with suppress(InputError):
            view = target.at("plain" if looks_inside else "bf16").through(module, copies)
            views[name] = view.at("bf16").with_view_logits()
    return views


def draws_for(view: Target, draws: int) -> int:
    """A view that averages over copies of each image has drawn that many times already."""
    return max(2, draws // max(1, view.view_copies // 2))


def moving(best: BestSoFar, views: Mapping[str, Target], draws: int) -> dict[str, Target]:
    """The best few, by the real model's errors after a few steps, at eps and at a radius where more images break."""
    rows = best.randomness.fork("trial").uniform(1)[:, 0].argsort()[:TRIAL_IMAGES]
    images, labels, randomness = best.images[rows], best.labels[rows], best.randomness[rows].fork("trial")

    def errors(view: Target, threat: Threat) -> float:
        rule = with_momentum(cosine(1, TRIAL_STEPS))
        options: dict[str, Any] = {"steps": TRIAL_STEPS, "draws": draws_for(view, draws)}
        found = ascend_on(
            view, images, labels, threat, randomness, loss=best.goal.margin, rule=rule, start=images, **options
        )
        logits = best.target.logits(found.points, randomness, 4)
        return 1 - float(best.goal.is_safe(predict(logits), labels).double().mean())

    scores = {}
    for name, view in views.items():
        with suppress(ModelError):
            scores[name] = (
                sum(errors(view, best.threat.scaled(factor)) for factor in TRIAL_RADII) if len(views) > 1 else 1
            )
    ranked = sorted(scores, key=lambda name: -scores[name])[:MOST_VIEWS]
    return {name: views[name] for name in ranked if scores[name] >= scores[ranked[0]] / 2}
