"""The model as an attack meets it: counted, batched and accelerated."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from advbench.base.errors import ModelError
from advbench.base.randomness import Randomness
from advbench.evaluation.judge import SELECTION_DRAWS, Judge
from advbench.models.acceleration import Copies
from advbench.models.batching import Batcher, Part, join
from advbench.models.classifier import Classifier
from advbench.models.gradients import input_gradient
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


@dataclass(eq=False, repr=False)
class Target(nn.Module):
    """Logits come as draws × images × classes. A deterministic model has one draw, however many are asked for.

    To other libraries it is an ordinary module in eval mode, with no children for them to change.

    - `model` is the user's module, to look at or to wrap for `through`, but not to change. `adapted` calls it as it
      needs to be called, and returns logits.
    - `views` are targets whose gradients come from a view. `searched_views` names those worth trying by default.
    - `spare(count)` gives images and labels that are not scored, or None if there are none.
    - `flags` holds what is known to be odd about the model. An attack adds what it finds.
    - `found_by` may count, by the name of a view, the images that it was the first to break. A row's page shows that.
    - `progress(fraction)` tells the user how far this call has got.
    """

    model: nn.Module
    adapted: nn.Module
    classes: int
    seed: int
    flags: set[str]
    _judge: Judge
    _batcher: Batcher
    _copies: Copies
    _prepare: Callable[[nn.Module, bool], Copies]
    _view: Copies | None = None
    has_view_logits: bool = False
    view_copies: int = 1
    _precision: Precision = "bf16"
    _views: Mapping[str, Copies] = field(default_factory=dict)
    searched_views: tuple[str, ...] = ()
    surrogate: "Target | None" = None
    spare: Callable[[int], tuple[Tensor, Tensor] | None] = lambda _count: None
    progress: Callable[[float], None] = lambda _fraction: None
    found_by: Counter[str] = field(default_factory=Counter)

    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.training = False

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """An empty one, since libraries ask a model's first parameter for its device."""
        yield nn.Parameter(torch.empty(0, device=self._judge.device), requires_grad=False)

    @property
    def randomized(self) -> bool:
        return self._copies.plain.randomized

    @property
    def shares_draws(self) -> bool:
        """Whether many draws cost one pass, as they do with `sample_logits`."""
        return self._copies.plain.sampler is not None

    @property
    def goal(self) -> Goal:
        return self._judge.goal

    @property
    def views(self) -> dict[str, "Target"]:
        return {name: replace(self.with_views({}, ()), _view=copies) for name, copies in self._views.items()}

    def with_views(self, views: Mapping[str, Copies], searched: tuple[str, ...]) -> "Target":
        return replace(self, _views=views, searched_views=searched)

    def through(self, view: nn.Module, copies: int = 1) -> "Target":
        """The same model, with gradients taken from a view, which holds `copies` of each image in memory."""
        return replace(self, _view=self._prepare(view, self._precision != "plain"), view_copies=copies)

    def with_view_logits(self) -> "Target":
        """The logits come from the view too, for a model whose own say little. A break is still the real model's."""
        return replace(self, has_view_logits=self._view is not None)

    def at(self, precision: Precision) -> "Target":
        """The default, "bf16", uses that where it pays. "float32" never does. "plain" has no speed-up at all."""
        return replace(self, _precision=precision)

    @property
    def logit_error(self) -> float:
        """How far a logit may be from the real model's, as a share of the logits' range."""
        copies = self._view if self._view and self.has_view_logits else self._copies
        return copies.error if self._precision == "bf16" else 0.0

    def charge(self, passes: int) -> None:
        """Count passes that were made by calling `adapted` directly."""
        self._copies.plain.meter.add(passes)

    def oracle(self) -> Oracle:
        exact = replace(self, _precision="float32", has_view_logits=False)
        shared = self.surrogate, self.spare, self.flags, self.progress
        return Oracle(self.classes, self.randomized, self.goal, exact.logits, exact.broken, *shared)

    def _map(
        self, view: Copies | None, work: Callable[[Classifier, slice], Part], count: int, draws: int = 0
    ) -> list[Part]:
        """Batches on the view, or else on the model. `draws` counts those whose graphs are held together."""
        copies = view or self._copies
        model = getattr(copies, self._precision)
        weight = max(1, model.passes(draws)) * (self.view_copies if view else 1)
        try:
            return self._batcher.map(partial(work, model), count, weight)
        except ModelError:
            if model is copies.plain:
                raise
            copies.drop_speedups()
            return self._map(view, work, count, draws)

    def forward(self, images: Tensor) -> Tensor:
        """Differentiable logits, images × classes, from one draw: the target as an ordinary model."""

        def work(model: Classifier, rows: slice) -> Tensor:
            if rows.stop - rows.start >= len(images) or not images.requires_grad:
                return model(images[rows])[0]
            # Were every batch's graph kept, the batch size would not bound the memory.
            return checkpoint(model, images[rows], use_reentrant=False, early_stop=False)[0]

        logits = join(self._map(self._view, work, len(images)))
        return logits + 0 * images.sum() if images.requires_grad else logits

    def logits(self, images: Tensor, randomness: Randomness | None = None, draws: int = EOT_DRAWS) -> Tensor:
        def work(model: Classifier, rows: slice) -> Tensor:
            return model(images[rows], None if randomness is None else randomness[rows], draws)

        with torch.no_grad():
            return join(self._map(self._view if self.has_view_logits else None, work, len(images)), 1)

    def gradient(
        self, images: Tensor, loss: Loss, *columns: Tensor, randomness: Randomness | None = None, draws: int = EOT_DRAWS
    ) -> tuple[Tensor, Tensor]:
        """The model's logits, and the gradient of `loss(logits, *columns)`. Each column has one entry per image."""

        def work(model: Classifier, rows: slice) -> tuple[Tensor, Tensor]:
            point = images[rows].detach().requires_grad_()
            logits = model(point, None if randomness is None else randomness[rows], draws)
            return logits.detach(), input_gradient(loss(logits, *(column[rows] for column in columns)), point)

        with torch.enable_grad():
            parts = self._map(self._view, work, len(images), draws)
        gradient = join([gradient for _, gradient in parts])
        is_own = self._view is None or self.has_view_logits
        logits = join([logits for logits, _ in parts], 1) if is_own else self.logits(images, randomness, draws)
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

        def work(model: Classifier, rows: slice) -> Tensor:
            point = images[rows].detach().requires_grad_()
            logits, gain = model(point, randomness[rows], draws), threat.around(point.detach()).linear_gain()
            leads = (self.goal.targeted_margin(logits, labels[rows], each) for each in classes[rows].T)
            return torch.stack([gain(input_gradient(lead, point, again=True)) for lead in leads], 1)

        with torch.enable_grad():
            return join(self._map(self._view, work, len(images), draws))

    def broken(self, images: Tensor, labels: Tensor, logits: Tensor, randomness: Randomness | None = None) -> Tensor:
        """Which images need no more search. `logits` only pick the suspects: the real model has the last word.

        A random model must be wrong by three standard deviations, since one unlucky draw is no break.
        """
        lead = self.goal.margins(logits, labels)
        suspects = ~(lead.mean(0) < 2.5 * lead.std(0)) if len(lead) > 1 and len(images) else ~(lead[0] < 0)
        if self.has_view_logits:
            # A view's logits cannot tell. A random model is too dear to ask at every step, so its caller must.
            suspects = torch.full_like(suspects, not self.randomized)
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
