"""The model as an attack meets it: counted, batched and accelerated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor, nn

from advbench.base.randomness import Randomness
from advbench.evaluation.judge import SELECTION_DRAWS, Judge
from advbench.models.acceleration import Copies
from advbench.models.classifier import Batcher, Classifier, join
from advbench.models.probes import input_gradient
from advbench.threats.goal import Goal, Loss, predict
from advbench.threats.threat import Threat

EOT_DRAWS = 10
Precision = Literal["plain", "float32", "bf16"]


@dataclass(frozen=True)
class Oracle:
    """All that a black-box attack gets. `logits` and `broken` are the target's, and return no graph."""

    classes: int
    randomized: bool
    goal: Goal
    logits: Callable[..., Tensor]
    broken: Callable[..., Tensor]
    surrogate: "Target | None"
    spare: Callable[[int], tuple[Tensor, Tensor] | None]
    flags: set[str]
    progress: Callable[[float], None]


@dataclass(frozen=True)
class Target:
    """Logits come as draws × images × classes. A deterministic model has one draw, however many are asked for.

    - `model` is the user's module, to look at or to wrap for `through`, but not to change.
    - `views` are targets whose gradients come from a view. `searched_views` names those worth trying by default.
    - `spare(count)` gives images and labels that are not scored, or None if there are none.
    - `flags` holds what is known to be odd about the model. An attack adds what it finds.
    - `progress(fraction)` tells the user how far this call has got.
    """

    model: nn.Module
    classes: int
    seed: int
    flags: set[str]
    _judge: Judge
    _batcher: Batcher
    _copies: Copies
    _prepare: Callable[[nn.Module, bool], Copies]
    _view: Copies | None = None
    _precision: Precision = "bf16"
    _views: Mapping[str, Copies] = field(default_factory=dict)
    searched_views: tuple[str, ...] = ()
    surrogate: "Target | None" = None
    spare: Callable[[int], tuple[Tensor, Tensor] | None] = lambda _count: None
    progress: Callable[[float], None] = lambda _fraction: None

    @property
    def randomized(self) -> bool:
        return self._copies.plain.randomized

    @property
    def goal(self) -> Goal:
        return self._judge.goal

    @property
    def views(self) -> dict[str, "Target"]:
        return {name: replace(self.with_views({}, ()), _view=copies) for name, copies in self._views.items()}

    def with_views(self, views: Mapping[str, Copies], searched: tuple[str, ...]) -> "Target":
        return replace(self, _views=views, searched_views=searched)

    def through(self, view: nn.Module) -> "Target":
        """The same model, with gradients taken from a view."""
        return replace(self, _view=self._prepare(view, self._precision != "plain"))

    def at(self, precision: Precision) -> "Target":
        """The default, "bf16", uses that where it pays. "float32" never does. "plain" has no speed-up at all."""
        return replace(self, _precision=precision)

    @property
    def logit_error(self) -> float:
        """How far a logit may be from the real model's, as a share of the logits' range."""
        return self._copies.error if self._precision == "bf16" else 0.0

    def oracle(self) -> Oracle:
        exact = self.at("float32")
        shared = self.surrogate, self.spare, self.flags, self.progress
        return Oracle(self.classes, self.randomized, self.goal, exact.logits, exact.broken, *shared)

    def _classifier(self, copies: Copies | None) -> Classifier:
        return getattr(copies or self._copies, self._precision)

    def __call__(self, images: Tensor) -> Tensor:
        """Differentiable logits, images × classes, from one draw: the target as an ordinary model."""
        model = self._classifier(self._view)
        logits = join(self._batcher.map(lambda rows: model(images[rows])[0], len(images)))
        return logits + 0 * images.sum() if images.requires_grad else logits

    def logits(self, images: Tensor, randomness: Randomness | None = None, draws: int = EOT_DRAWS) -> Tensor:
        model = self._classifier(self._copies)

        def work(rows: slice) -> Tensor:
            return model(images[rows], None if randomness is None else randomness[rows], draws)

        with torch.no_grad():
            return join(self._batcher.map(work, len(images)), 1)

    def gradient(
        self, images: Tensor, loss: Loss, *columns: Tensor, randomness: Randomness | None = None, draws: int = EOT_DRAWS
    ) -> tuple[Tensor, Tensor]:
        """The model's logits, and the gradient of `loss(logits, *columns)`. Each column has one entry per image."""
        model = self._classifier(self._view)

        def work(rows: slice) -> tuple[Tensor, Tensor]:
            point = images[rows].detach().requires_grad_()
            logits = model(point, None if randomness is None else randomness[rows], draws)
            return logits.detach(), input_gradient(loss(logits, *(column[rows] for column in columns)), point)

        with torch.enable_grad():
            parts = self._batcher.map(work, len(images), model.passes(draws))
        gradient = join([gradient for _, gradient in parts])
        logits = self.logits(images, randomness, draws) if self._view else join([logits for logits, _ in parts], 1)
        if not gradient.sum().isfinite():
            if not gradient[~logits.isnan().any(2).any(0)].isfinite().all():
                self.flags.add("nan-gradients")
            gradient = gradient.nan_to_num(0, 1e18, -1e18)
        return logits, gradient

    def linear_gains(
        self, images: Tensor, labels: Tensor, classes: Tensor, threat: Threat, randomness: Randomness, draws: int
    ) -> Tensor:
        """How much each target class could gain on the label within the ball, if the model were linear.

        `classes` is images × classes. It costs one forward pass, and one backward pass for each class.
        """
        model = self._classifier(self._view)

        def work(rows: slice) -> Tensor:
            point = images[rows].detach().requires_grad_()
            logits, gain = model(point, randomness[rows], draws), threat.around(point.detach()).linear_gain()
            leads = (self.goal.targeted_margin(logits, labels[rows], each) for each in classes[rows].T)
            return torch.stack([gain(input_gradient(lead, point, again=True)) for lead in leads], 1)

        with torch.enable_grad():
            return join(self._batcher.map(work, len(images), model.passes(draws)))

    def broken(self, images: Tensor, labels: Tensor, logits: Tensor, randomness: Randomness | None = None) -> Tensor:
        """Which images need no more search. `logits` only pick the suspects: the real model has the last word.

        A random model must be wrong by three standard deviations, since one unlucky draw is no break.
        """
        lead = self.goal.margins(logits, labels)
        suspects = ~(lead.mean(0) < 2.5 * lead.std(0)) if len(lead) > 1 and len(images) else ~(lead[0] < 0)
        rows = suspects.nonzero()[:, 0]
        if len(rows):
            draws = None if randomness is None else randomness[rows].fork("confirm")
            real = self._judge.logits(images[rows], draws, SELECTION_DRAWS)
            wrong = ~self.goal.is_safe(predict(real), labels[rows]).any(0)
            if self.randomized:
                lead = self.goal.margins(real, labels[rows])
                wrong &= ~(lead.mean(0) < 3 * lead.std(0))
            suspects[rows] = wrong
        return suspects
