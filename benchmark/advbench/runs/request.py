"""What the user asked for, in their own words."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Number
from os import PathLike
from typing import Any

import torch

from advbench.base.errors import InputError
from advbench.runs.model_under_test import ModelSpec
from advbench.threats.threat import DEFAULT_NORM


@dataclass(frozen=True)
class Request:
    """The options of `advbench run`. Lists are written with commas, and an empty field takes its default."""

    defense: str = ""
    model: str = ""
    weights: str = ""
    suite: str = ""
    attack: str = ""
    surrogate: str = ""
    preset: str = ""
    dataset: str = ""
    arch: str = ""
    recipe: str = ""
    epochs: int | None = None
    norm: str = DEFAULT_NORM
    eps: str = ""
    train_eps: str = ""
    n: int | None = None
    seed: str = "0"
    set: tuple[str, ...] = ()
    plugin: tuple[str, ...] = ()
    clean_check: bool = True
    device: str = ""
    batch_size: int | None = None
    out: str = "."
    executor: str = "local"
    name: str = ""
    weights_key: str = ""
    normalize: str = ""
    reject_class: int | None = None
    init: str = ""
    teacher: str = ""
    teacher_weights: str = ""
    target: str = ""
    eight_bit: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            object.__setattr__(
                self, field.name, field.default if value is None else _as_typed(field.name, value, field.default)
            )

    def model_spec(self, spec: str) -> ModelSpec:
        return ModelSpec(spec, self.weights, self.weights_key, self.normalize)

    def anywhere(self) -> "Request":
        """The same request, less the options that change no result."""
        return replace(self, device="", batch_size=None, out=".", executor="local")

    def command(self) -> str:
        words, request = ["advbench", "run"], self.anywhere()
        for field in fields(self):
            value = getattr(request, field.name)
            if isinstance(value, bool):
                words += [f"--{'' if value else 'no-'}{field.name.replace('_', '-')}"] * (value != field.default)
            elif value != field.default:
                for item in value if isinstance(value, tuple) else [value]:
                    words += [f"--{field.name.replace('_', '-')}", str(item)]
        return shlex.join(words)


def _text(value: Any) -> str:
    """As it would be written on the command line."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _settings(value: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, item in value.items():
        yield from (
            _settings(item, f"{prefix}{name}.") if isinstance(item, Mapping) else [f"{prefix}{name}={_text(item)}"]
        )


def _as_typed(name: str, value: Any, default: Any) -> Any:
    """Python and TOML have numbers, paths, lists and tables, where the command line has only text."""
    if name == "set" and isinstance(value, Mapping):
        return tuple(_settings(value))
    if name == "normalize" and isinstance(value, list | tuple):
        return "/".join(map(_text, value))
    is_plain = isinstance(value, str | PathLike | Number | torch.device)
    is_list = isinstance(value, list | tuple | range) and all(
        isinstance(each, str | PathLike | Number) for each in value
    )
    if isinstance(default, tuple) and (is_plain or is_list):
        return tuple(map(str, [value] if is_plain else value)) if value else ()
    if isinstance(default, str) and (is_plain or (is_list and name in ("defense", "attack", "eps", "seed"))):
        return _text(value)
    if default is None and re.fullmatch(r"-?\d+", str(value)):
        return int(value)
    if isinstance(default, bool) and isinstance(value, bool):
        return value
    wanted = {tuple: "text, or a list of texts", str: "text", bool: "true or false"}.get(
        type(default), "a whole number"
    )
    raise InputError(f"{name} must be {wanted}, not {value!r}.")


def split_setting(setting: str) -> tuple[str, str]:
    """`NAME.option=value` as `NAME.option` and the value. The name and the value may hold dots and equals signs."""
    match = re.fullmatch(r"(.+?\.\w+)\s*=(.*)", setting.strip(), re.DOTALL)
    if not match or not split_list(match[2]):
        raise InputError(f"Write --set as NAME.option=value, as in recipe.lr=0.1, not {setting!r}.")
    return match[1], match[2]


def split_list(text: str | float) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in str(text).split(",") if part.strip()))
