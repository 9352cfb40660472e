"""A view is a BPDA surrogate: a differentiable form of a model, which an informed attacker would search on."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from advbench.models.outputs import logits_in


@dataclass(frozen=True)
class View:
    """`build` takes a module of class `of`, wherever it sits in a model, and returns its BPDA surrogate.

    It must leave that module unchanged. A view that is not `searched` is reached only as
    `--attack NAME@VIEW`.
    """

    name: str
    of: type[nn.Module]
    build: Callable[[Any], nn.Module]
    searched: bool = True


class StandIn(nn.Module):
    """A model, run in another way. `run` goes around its forward pass, and around its `sample_logits` if it has one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    @property
    def sample_logits(self) -> Callable[[Tensor, int], Tensor]:
        """Like the model's, it is an AttributeError where there is none."""
        sampler: Any = self.model.sample_logits
        return lambda images, draws: self.run(lambda points: sampler(points, draws), images)

    def forward(self, images: Tensor) -> Tensor:
        return self.run(lambda points: logits_in(self.model(points)), images)

    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        raise NotImplementedError


def replace_module(model: nn.Module, path: str, replacement: nn.Module) -> nn.Module:
    """A model that shares everything with this one, except the submodule at the dotted `path`."""
    if not path:
        return replacement
    child, _, rest = path.partition(".")
    twin = copy.copy(model)
    twin._modules = {**model._modules, child: replace_module(model.get_submodule(child), rest, replacement)}
    return twin


def build_views(model: nn.Module, views: Sequence[View]) -> dict[str, tuple[nn.Module, list[View]]]:
    """Each surrogate by name, with the views that made it. Where defenses are stacked, their views are too."""
    built: dict[str, tuple[nn.Module, list[View]]] = {}
    for place, view in enumerate(views):
        paths = [path for path, module in model.named_modules() if isinstance(module, view.of)]
        if not paths:
            continue
        surrogate = model
        for path in reversed(paths):
            surrogate = replace_module(surrogate, path, view.build(surrogate.get_submodule(path)))
        built[view.name] = surrogate, [view]
        others = [other for other in views[place + 1 :] if other.of is not view.of]
        for name, (stacked, used) in build_views(surrogate, others).items():
            built[f"{view.name}+{name}"] = stacked, [view, *used]
    return built
