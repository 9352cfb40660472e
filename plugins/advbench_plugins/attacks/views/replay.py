"""Run a tape again under autograd. The values are the model's own, and the gradient gets past every cut."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from advbench_plugins.attacks.views.heads import Heads
from advbench_plugins.attacks.views.quantised import float_twin
from advbench_plugins.attacks.views.slopes import Shape, fitted_slope, secant, shape_of, with_gradient_of
from advbench_plugins.attacks.views.tape import Operation, Slot, Tape, substituted, tensors_in

_TAKES_A_SHAPE = re.compile(r"_like\b|::new_")


class Replay:
    """`heads` are the outputs of the layers that give `width` values for each image.

    `cuts` counts the places where the images' effect went on with no gradient. With `soften`, every curved elementwise
    operation gets a wide slope too.
    """

    def __init__(self, tape: Tape, images: Tensor, width: int, *, soften: bool = False) -> None:
        self.count, self.width, self.soften = len(images), width, soften
        self.values = {slot: _own(tensor) for slot, tensor in tape.given.items()} | {tape.input: images.clone()}
        # A tensor of integers, booleans or quantised values cannot carry a gradient, so a float twin does.
        self.twins: dict[Slot, Tensor] = {}
        self.dependent = {tape.input, *tape.foreign}
        self.latest: dict[tuple[int, ...], Tensor] = {tuple(images.shape): images}
        self.heads, self.cuts = Heads(width), 0
        overwrites = any(operation.function._schema.is_mutable for operation in tape.operations)
        keeping = saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved)
        with keeping if overwrites else nullcontext():
            for operation in tape.operations:
                self._step(operation)
        self.output = self.values[tape.output]

    def _carrier(self, slot: Slot) -> Tensor | None:
        return self.values[slot] if self.values[slot].requires_grad else self.twins.get(slot)

    def _call(self, operation: Operation, replacements: Mapping[Slot, Tensor]) -> Any:
        def value(slot: Slot) -> Tensor:
            return replacements[slot] if slot in replacements else self.values[slot]

        arguments, keywords = substituted((operation.arguments, operation.keywords), Slot, value)
        return operation.function(*arguments, **keywords)

    def _step(self, operation: Operation) -> None:
        # Such as zeros_like and new_empty take only a shape.
        sources = [] if _TAKES_A_SHAPE.search(operation.function.name()) else operation.inputs
        for slot in sources:
            if slot in self.dependent and self._carrier(slot) is None:
                self.cuts += 1
                self._link(slot)
        carriers = {slot: carrier for slot in sources if (carrier := self._carrier(slot)) is not None}
        schema = operation.function._schema
        written = schema.arguments[0].alias_info if schema.arguments else None
        in_place = bool(written and written.is_write) and torch.Tag.inplace_view not in operation.function.tags
        target = self.values[operation.inputs[0]] if in_place and (carriers or operation.drawn) else None
        outputs = self._outputs(operation, {} if target is None else {operation.inputs[0]: target.clone()})
        if carriers:
            outputs[0] = self._mended(operation, outputs[0], carriers)
        if target is not None:
            outputs[0] = target.copy_(outputs[0])
        self.values.update(zip(operation.outputs, outputs, strict=True))
        if carriers or not self.dependent.isdisjoint(sources):
            self.dependent.update(operation.outputs)
        if (carrier := self._carrier(operation.outputs[0])) is not None:
            self.latest[tuple(carrier.shape)] = carrier
            self.heads.note(operation, carrier, carriers, partial(self._only_rescales, operation))

    def _outputs(self, operation: Operation, replacements: Mapping[Slot, Tensor]) -> list[Tensor]:
        if operation.drawn and not any(self.values[slot].requires_grad for slot in operation.inputs):
            return [each.clone() for each in operation.drawn]
        try:
            # A quantised operator would only warn that it has no gradient, and then give a wrong one.
            with torch.set_grad_enabled(operation.function.namespace == "aten"):
                outputs = tensors_in(self._call(operation, replacements))
        except RuntimeError:
            with torch.no_grad():
                outputs = tensors_in(self._call(operation, replacements))
        for place, drawn in enumerate(operation.drawn):
            outputs[place] = with_gradient_of(drawn, outputs[place]) if outputs[place].requires_grad else drawn
        return outputs

    def _mended(self, operation: Operation, output: Tensor, carriers: Mapping[Slot, Tensor]) -> Tensor:
        """The first output, with a gradient if one can be made for it. Where it cannot hold one, its twin does."""
        if output.is_quantized:
            output = output.detach()
        other = self._by_secant(operation, output, carriers)
        if other is None and output.requires_grad and output.is_floating_point():
            return output
        other = self._by_twins(operation, output, carriers) if other is None else other
        if other is None:
            return output
        self.cuts += not self.soften
        if output.is_floating_point():
            return with_gradient_of(output, other).to(output.dtype)
        value = output.dequantize() if output.is_quantized else output
        self.twins[operation.outputs[0]] = with_gradient_of(value, other)
        return output

    def _applier(self, operation: Operation, slot: Slot) -> Callable[[Tensor], Tensor]:
        def apply(source: Tensor) -> Tensor:
            # An operation in place would write to its first input.
            fixed = {each: self.values[each].detach().clone() for each in operation.inputs[:1] if each != slot}
            if (dtype := self.values[slot].dtype) != source.dtype:
                source = source > 0.5 if dtype == torch.bool else source.round().to(dtype)
            return tensors_in(self._call(operation, fixed | {slot: source}))[0]

        return apply

    def _shape(self, operation: Operation, slot: Slot) -> Shape:
        given = *operation.arguments, *operation.keywords.values()
        words = [each for each in given if isinstance(each, str | torch.dtype)]
        trivial = [each if each in (0, 1) else None for each in given if isinstance(each, int | float)]
        key = operation.inputs.index(slot), operation.inputs.count(slot), *words, *trivial
        is_alone = len(set(operation.inputs)) == 1
        return shape_of(operation.function, key, self._applier(operation, slot), self.values[slot], is_alone)

    def _by_secant(self, operation: Operation, output: Tensor, carriers: Mapping[Slot, Tensor]) -> Tensor | None:
        (slot, source), *others = carriers.items()
        function = operation.function
        if others or operation.drawn or function.is_view or self.values[slot].is_quantized or output.is_quantized:
            return None
        is_elementwise = torch.Tag.pointwise in function.tags
        if not is_elementwise and (output.shape != source.shape or len(operation.outputs) > 1):
            return None
        if self.values[slot].is_floating_point():
            shape = self._shape(operation, slot) if output.is_floating_point() else "flat"
            if shape != "flat" and not (self.soften and is_elementwise and shape == "curved"):
                return None
        elif self.values[slot].dtype != torch.bool or not is_elementwise:
            return None
        with suppress(RuntimeError):
            return source * secant(self._applier(operation, slot), source.detach())
        return None

    def _by_twins(self, operation: Operation, output: Tensor, carriers: Mapping[Slot, Tensor]) -> Tensor | None:
        """The same operation on floats."""
        with suppress(RuntimeError, IndexError):
            copies = {slot: carrier.clone() for slot, carrier in carriers.items()}
            arguments = substituted(operation.arguments, Slot, lambda slot: copies.get(slot, self.values[slot]))
            other = float_twin(operation.function, arguments)
            if other is None and operation.function is torch.ops.aten._to_copy.default:
                other = arguments[0].to(output.device)
            if other is None and any(slot in self.twins for slot in carriers):
                other = tensors_in(self._call(operation, copies))[0]
            if other is not None and other.requires_grad and other.shape == output.shape:
                return other
        return None

    def _link(self, slot: Slot) -> None:
        """A tensor that lost its gradient on the way takes that of the latest one like it, perhaps less a dimension."""
        value = self.values[slot]
        if not value.is_floating_point() or value.ndim < 2 or (value.ndim != 4 and len(value) % self.count):
            return
        shape = tuple(value.shape)
        sources = [self.latest.get(shape)] if value.ndim > 2 or shape[1] != self.width else []
        for extra in range(1, value.ndim) if value.ndim > 4 else ():
            source = self.latest.get(shape[:extra] + shape[extra + 1 :])
            sources.append(None if source is None else source.unsqueeze(extra))
        for source in sources:
            if source is not None and (slope := fitted_slope(value, source)) is not None:
                self.values[slot] = with_gradient_of(value, source * slope).to(value.dtype)
                return

    def _only_rescales(self, operation: Operation, head: Slot) -> bool:
        """A bias, a temperature or a last normalisation belongs to the head."""
        others = [slot for slot in operation.inputs if slot != head]
        if any(slot in self.dependent or self.values[slot].numel() > self.width for slot in others):
            return False
        if not self.values[head].is_floating_point() or "batch_norm" in operation.function.name():
            return True
        return torch.Tag.pointwise in operation.function.tags and self._shape(operation, head) == "linear"


def _own(tensor: Tensor) -> Tensor:
    """A weight is shared. Anything else may be written to, or come from inference mode."""
    return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
