"""What the user asked for, in their own words."""

import re
import shlex
from dataclasses import dataclass, fields, replace

from advbench.base.errors import InputError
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

    def anywhere(self) -> "Request":
        """The same request, less the options that change no result."""
        return replace(self, device="", batch_size=None, out=".", executor="local")

    def command(self) -> str:
        words, request = ["advbench", "run"], self.anywhere()
        for field in fields(self):
            value = getattr(request, field.name)
            if value is False:
                words.append(f"--no-{field.name.replace('_', '-')}")
            elif value != field.default:
                for item in value if isinstance(value, tuple) else [value]:
                    words += [f"--{field.name.replace('_', '-')}", str(item)]
        return shlex.join(words)


def split_setting(setting: str) -> tuple[str, str]:
    """`NAME.option=value` as `NAME.option` and the value. The name and the value may hold dots and equals signs."""
    match = re.fullmatch(r"(.+?\.\w+)\s*=(.*)", setting.strip(), re.DOTALL)
    if not match or not split_list(match[2]):
        raise InputError(f"Write --set as NAME.option=value, as in recipe.lr=0.1, not {setting!r}.")
    return match[1], match[2]


def split_list(text: str | float) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in str(text).split(",") if part.strip()))
