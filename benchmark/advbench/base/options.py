"""Typed options: the fields of a frozen dataclass, which `--set` reaches and `list` shows."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar, dataclass_transform

from advbench.base.errors import InputError, unknown
from advbench.base.numbers import parse_number

Options = TypeVar("Options")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass_transform(frozen_default=True)
class Configurable:
    """Subclasses become frozen dataclasses. Each annotated field is an option, and needs a default."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


def option_values(options: Any) -> dict[str, bool | int | float | str]:
    """The fields that can be written on a command line."""
    values = {field.name: getattr(options, field.name) for field in fields(options) if field.name != "name"}
    return {name: value for name, value in values.items() if isinstance(value, bool | int | float | str)}


def configure(options: Options, settings: Mapping[str, Any], owner: str) -> Options:
    """A copy with `settings` applied. Each value, text or not, is read as the type that its field declares."""
    current: Any = options
    known, declared = option_values(current), {field.name: field.type for field in fields(current)}
    changes = {}
    for name, value in settings.items():
        if name not in known:
            raise unknown(f"option of {owner}", name, known)
        kind = float if declared[name] in (float, "float") else type(known[name])
        changes[name] = _parse(str(value), kind, f"{owner}.{name}")
    return replace(current, **changes)


def _parse(text: str, kind: type, what: str) -> Any:
    if kind is str:
        return text
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise InputError(f"{what} must be true or false, not {text!r}.")
        return _BOOLEANS[text.lower()]
    number = parse_number(text, what)
    if kind is int and not number.is_integer():
        raise InputError(f"{what} must be a whole number, not {text!r}.")
    return kind(number)


def format_option(value: bool | int | float | str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def changed_options(options: Any, baseline: Any, prefix: str = "") -> list[str]:
    """`name=value` for each option that differs from the baseline's."""
    before = option_values(baseline)
    values = option_values(options).items()
    return [f"{prefix}{name}={format_option(value)}" for name, value in values if value != before[name]]
