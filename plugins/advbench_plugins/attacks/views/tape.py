"""Record the operations of one call of a model, below autograd.

There they look the same whether the model ran under no_grad, in TorchScript, in a custom Function or in a closure.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Slot:
    """Stands for a tensor in an operation's arguments."""


class Operation(NamedTuple):
    """`drawn` holds the outputs of a random operation, which running it again would not give."""

    function: OpOverload
    arguments: list[Any]
    keywords: dict[str, Any]
    inputs: list[Slot]
    outputs: list[Slot]
    drawn: list[Tensor]


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, tuple | list):
        return [tensor for each in values for tensor in tensors_in(each)]
    return [values] if isinstance(values, Tensor) else []


def substituted(values: Any, kind: type, substitute: Callable[[Any], Any]) -> Any:
    """Arguments with everything of one kind replaced. It is many times quicker than torch's general trees."""
    if isinstance(values, dict):
        return {name: substituted(each, kind, substitute) for name, each in values.items()}
    if isinstance(values, tuple | list):
        return [substituted(each, kind, substitute) for each in values]
    return substitute(values) if isinstance(values, kind) else values


class Tape(TorchDispatchMode):
    """`given` holds the tensors that no recorded operation made. `foreign` ones came back from NumPy or the like."""

    def __init__(self, model: Callable[[Tensor], Tensor], images: Tensor) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.given: dict[Slot, Tensor] = {}
        self.foreign: set[Slot] = set()
        self._images, self._slots = images.detach().clone(), dict[Hashable, Slot]()
        # Tensors are known by their memory, so that `.data` and `.detach()` hide nothing. None may be freed meanwhile.
        self._alive: list[Tensor] = []
        self.input = self._new_slot(self._images)
        # Without gradients, some layers take fused paths that have no derivative.
        with torch.enable_grad(), self:
            self.output = self._slot_of(model(self._images))
        self._alive.clear()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports the compiler, which takes longer than a whole search.
        return False

    def _new_slot(self, tensor: Tensor) -> Slot:
        self._alive.append(tensor)
        self._slots[_memory_of(tensor)] = slot = Slot()
        return slot

    def _slot_of(self, tensor: Tensor) -> Slot:
        if (slot := self._slots.get(_memory_of(tensor))) is None:
            slot = self._new_slot(tensor)
            self.given[slot] = tensor if isinstance(tensor, nn.Parameter) else tensor.clone()
        return slot

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A gradient that the model takes for itself counts as a constant, which is the usual BPDA of a purifier.
        if torch._C._current_graph_task_id() != -1 or func in (aten.detach.default, aten.detach_.default):
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            if args[0].shape[:1] == self._images.shape[:1] or args[0].numel() >= self._images[0].numel():
                self._slots.pop(_memory_of(args[0]), None)
                self.foreign.add(self._slot_of(args[0]))
            return func(*args, **kwargs)
        inputs = [self._slot_of(tensor) for tensor in tensors_in((args, *kwargs.values()))]
        arguments, keywords = substituted((args, kwargs), Tensor, self._slot_of)
        if outputs := tensors_in(result := func(*args, **kwargs)):
            drawn = [each.clone() for each in outputs] if torch.Tag.nondeterministic_seeded in func.tags else []
            self.operations.append(Operation(func, arguments, keywords, inputs, [*map(self._new_slot, outputs)], drawn))
        return result


def _memory_of(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
