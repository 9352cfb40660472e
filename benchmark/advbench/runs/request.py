"""What the user asked for, in their own words."""

import shlex
from dataclasses import dataclass, fields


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
    norm: str = "linf"
    eps: str = ""
    train_eps: str = ""
    n: int | None = None
    seed: str = "0"
    set: tuple[str, ...] = ()
    plugin: tuple[str, ...] = ()
    device: str = ""
    batch_size: int | None = None
    out: str = "."

    def command(self) -> str:
        """The command line, less the options that change no result."""
        words = ["advbench", "run"]
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default and field.name not in ("device", "batch_size", "out"):
                for item in value if isinstance(value, tuple) else [value]:
                    words += [f"--{field.name.replace('_', '-')}", str(item)]
        return shlex.join(words)


def split_list(text: str | float) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in str(text).split(",") if part.strip()))
