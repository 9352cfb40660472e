"""Run an exported graph by calling its tensor operators one after another. No code is generated or evaluated."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}
MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_"
LITERALS = ("int", "ints", "float", "floats", "bool", "bools", "string", "strings")
LISTS = ("tensors", "sym_ints", "sym_floats", "sym_bools", "optional_tensors")
DEVICE = "<device>"


class Unsupported(Exception):
    """The archive holds something that is not run. The message says what."""


def _with_gradients(enabled: bool, graph: "Program", *arguments: Any) -> list[Any]:
    with torch.set_grad_enabled(enabled and torch.is_grad_enabled()):
        return graph(*arguments)


def _with_autocast(device: str, dtype: Any, enabled: bool, _cache: Any, graph: "Program", *arguments: Any) -> list[Any]:
    with torch.autocast(device, dtype, enabled):
        return graph(*arguments)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in ARITHMETIC.split()},
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch.sym_int": int,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_not": operator.not_,
    "torch._sym_sqrt": math.sqrt,
    # It would tie the model to the device and precision of its export.
    "torch.ops.aten._assert_tensor_metadata.default": lambda *_arguments, **_options: None,
    # The same wherever a view is possible, and which are possible varies with the device's memory layouts.
    "torch.ops.aten.view.default": torch.reshape,
}
CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_gradients,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.higher_order.cond": lambda test, yes, no, operands: (yes if test else no)(*operands),
}


def _function(target: str) -> Callable[..., Any]:
    if target in FUNCTIONS:
        return FUNCTIONS[target]
    if match := re.fullmatch(r"torch\.ops\.aten\.(\w+)\.(\w+)", target):
        found = getattr(getattr(torch.ops.aten, match[1], None), match[2], None)
        # `aten` also holds TorchScript's built-ins, and operators that open files or print.
        if isinstance(found, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(found.name()):
            opens_file = any(argument.name == "filename" for argument in found._schema.arguments)
            if not opens_file and match[1] != "_print":
                return found
    raise Unsupported(f"calls {target[:100]}, which is not one of PyTorch's tensor operators")


@dataclass(frozen=True)
class Name:
    text: str


def _parsed(argument: Mapping[str, Any], names: set[str]) -> Any:
    """An argument, with a `Name` for each value that is known only during a run. Those are added to `names`."""
    [(tag, value)] = argument.items()
    kind = tag.removeprefix("as_")
    if kind in ("name", "device"):
        names.add(text := DEVICE if kind == "device" else value)
        return Name(text)
    if kind in ("tensor", "sym_int", "sym_float", "sym_bool", "optional_tensor"):
        return _parsed(value, names)
    if kind in LISTS:
        return [_parsed(item, names) for item in value]
    if kind in ("float", "floats"):
        # Infinity is stored as text.
        return float(value) if kind == "float" else [float(item) for item in value]
    if kind in LITERALS:
        return value
    constants: dict[str, Mapping[Any, Any]] = {
        "none": {True: None},
        "scalar_type": DTYPES,
        "memory_format": MEMORY_FORMATS,
        "layout": {7: torch.strided},
    }
    if kind == "graph":
        names.add(DEVICE)
        return Program(value["graph"])
    if kind not in constants or value not in constants[kind]:
        raise Unsupported(f"has an argument of the kind {kind[:100]}")
    return constants[kind][value]


def _filled(argument: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(argument, Name):
        return values[argument.text]
    if isinstance(argument, Program):
        return partial(argument, values[DEVICE])
    return [_filled(item, values) for item in argument] if isinstance(argument, list) else argument


def _store(place: Any, result: Any, values: dict[str, Any]) -> None:
    if isinstance(place, Name):
        values[place.text] = result
    elif isinstance(place, list):
        for part, item in zip(place, result, strict=True):
            _store(part, item, values)


def _is_training(given: Mapping[str, Any]) -> bool:
    """Normalisation with no running statistics always counts as training, and dropout at a rate of 0 does nothing."""
    is_on = any(given.get(flag) is True for flag in ("train", "training"))
    has_effect = given.get("running_mean") is not None or given.get("p") or given.get("dropout")
    return bool((is_on and has_effect) or given.get("dropout_p"))


class Step:
    def __init__(self, node: Mapping[str, Any]) -> None:
        is_control_flow = node["target"] in CONTROL_FLOW
        self.function = CONTROL_FLOW[node["target"]] if is_control_flow else _function(node["target"])
        self.uses: set[str] = set()
        given = [(each["name"], _parsed(each["arg"], self.uses), each.get("kind") == 2) for each in node["inputs"]]
        if _is_training({name: value for name, value, _ in given}):
            raise Unsupported(
                "was exported in training mode, which cannot be undone. Call model.eval() before exporting"
            )
        self.arguments = [value for _, value, by_keyword in given if not by_keyword]
        self.options = {name: value for name, value, by_keyword in given if by_keyword}
        outputs = [_parsed(output, set()) for output in node["outputs"]]
        self.outputs = outputs if is_control_flow or len(outputs) > 1 else next(iter(outputs), None)


class Program:
    def __init__(self, graph: Mapping[str, Any]) -> None:
        returned = {DEVICE}
        self.inputs = [_parsed(each, set()) for each in graph["inputs"]]
        self.outputs = [_parsed(each, returned) for each in graph["outputs"]]
        self.steps = [Step(node) for node in graph["nodes"]]
        last_use = {name: step for step in self.steps for name in step.uses - returned}
        self.finished: Sequence[list[str]] = [
            [name for name in step.uses if last_use.get(name) is step] for step in self.steps
        ]

    def __deepcopy__(self, _memo: Any) -> "Program":
        return self

    def __call__(self, device: torch.device, *inputs: Any) -> list[Any]:
        values: dict[str, Any] = {DEVICE: device}
        _store(self.inputs, inputs, values)
        for step, finished in zip(self.steps, self.finished, strict=True):
            options = {name: _filled(value, values) for name, value in step.options.items()}
            _store(step.outputs, step.function(*_filled(step.arguments, values), **options), values)
            for name in finished:
                del values[name]
        return _filled(self.outputs, values)
