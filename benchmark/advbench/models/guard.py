"""Leave a user's modules as they were found."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy


def in_eval_mode(model: nn.Module) -> nn.Module:
    # An exported program refuses, since its mode is written into its graph.
    with suppress(NotImplementedError):
        model.eval()
    return model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    in_eval_mode(model)
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def without_weight_gradients(weights: Iterable[Tensor]) -> Iterator[None]:
    trainable = [weight.requires_grad_(False) for weight in weights if weight.requires_grad and not is_lazy(weight)]
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Eval mode, with no gradients for the weights, for a model that advbench built."""
    with evaluating(model), without_weight_gradients(model.parameters()):
        yield


class Guard:
    """Remembers the state of every module that a model holds or calls, even through a function or a plain list."""

    def __init__(self) -> None:
        self.attributes: dict[nn.Module, dict[str, Any]] = {}
        self.held: dict[nn.Module, dict[str, Tensor]] = {}
        self.values: dict[Tensor, Tensor] = {}
        self.gradients: dict[Tensor, Tensor | None] = {}

    def watch(self, model: nn.Module) -> None:
        for module in model.modules() if model not in self.attributes else ():
            if module not in self.attributes:
                self.attributes[module], self.held[module] = _copied(vars(module)), _tensors_of(module)
            for tensor in self.held[module].values():
                if tensor not in self.values:
                    self.values[tensor] = tensor.detach().clone()
                    if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
                        self.gradients[tensor] = tensor.grad

    @contextmanager
    def watching_calls(self) -> Iterator[None]:
        def watch(module: nn.Module, _inputs: Any) -> None:
            self.watch(module)
            for weight in self.gradients.keys() & set(module.parameters(recurse=False)):
                weight.grad = None

        with register_module_forward_pre_hook(watch):
            yield

    @contextmanager
    def protecting(self) -> Iterator[None]:
        """A model that took a backward pass, or changed a weight or a buffer, is afterwards as it was."""
        for weight in self.gradients:
            weight.grad = None
        try:
            yield
        finally:
            if self.changed():
                self.restore()
            for weight, gradient in self.gradients.items():
                weight.grad = gradient

    def changed(self) -> list[nn.Module]:
        """The modules whose own weights or buffers are not as they were."""

        def is_as_it_was(module: nn.Module) -> bool:
            now = _tensors_of(module)
            return all(now.get(name) is old and _same(old, self.values[old]) for name, old in self.held[module].items())

        return [module for module in self.attributes if not is_as_it_was(module)]

    def restore(self) -> None:
        for module, attributes in self.attributes.items():
            # Its mode is `evaluating`'s to put back.
            mode = {name: value for name, value in vars(module).items() if name == "training"}
            vars(module).clear()
            vars(module).update(_copied(attributes) | mode)
        for tensor, value in self.values.items():
            if not _same(tensor, value):
                tensor.data = value.clone()


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    return {name: tensor for name, tensor in own if not is_lazy(tensor)}


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: copy.copy(value) if isinstance(value, list | dict | set | deque) else value
        for name, value in attributes.items()
    }


def _same(tensor: Tensor, value: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    return torch.equal(tensor, value) or (tensor.shape == value.shape and bool(value.isnan().any()))
