"""What a defense is given at each step."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from advbench.base.errors import PluginError
from advbench.threats.threat import Threat


class BatchNumber:
    """A whole number that is no index into a tensor, since that is nearly always a slip for `batch.ids`."""

    def __init__(self, number: int) -> None:
        self.number = number

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "item" in func.__name__ or "index" in func.__name__:
            cls._refuse()
        return func(*(int(each) if isinstance(each, cls) else each for each in args), **(kwargs or {}))

    def __index__(self) -> NoReturn:
        self._refuse()

    @staticmethod
    def _refuse() -> NoReturn:
        raise PluginError(
            "batch.index is the number of the batch within its epoch. For state that belongs to each image, index by "
            "batch.ids. If the batch's number is meant, write int(batch.index)."
        )


def _like_int(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: method(self.number, *(getattr(each, "number", each) for each in others))


for _name in ("add", "sub", "mul", "mod", "floordiv", "truediv", "pow", "and_"):
    _apply = getattr(operator, _name)
    setattr(BatchNumber, f"__{_name.strip('_')}__", _like_int(_apply))
    setattr(BatchNumber, f"__r{_name.strip('_')}__", _like_int(lambda own, other, apply=_apply: apply(other, own)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg"):
    setattr(BatchNumber, f"__{_name}__", _like_int(getattr(operator, _name)))
for _name in ("int", "float", "bool", "hash", "repr", "format", "divmod"):
    setattr(BatchNumber, f"__{_name}__", _like_int(getattr(int, f"__{_name}__")))


class Log:
    """Sums stay on the device until the epoch ends."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[Any, int]] = {}

    def __call__(self, **values: Tensor | float) -> None:
        for name, value in values.items():
            total, count = self.sums.get(name, (0.0, 0))
            mean = value.detach().float().mean() if isinstance(value, Tensor) else float(value)
            self.sums[name] = total + mean, count + 1

    def means(self) -> dict[str, float]:
        return {name: float(total) / count for name, (total, count) in self.sums.items()}


def _no_teacher(_images: Tensor) -> Tensor:
    raise PluginError("A defense that calls batch.teacher must set needs_teacher = True.")


@dataclass(frozen=True)
class Batch:
    """`ids` are the images' places in the training set, and `progress` is the fraction of training done.

    `index` counts batches from 0 in each epoch. `log(name=value)` adds the epoch's mean of a value to the log.
    """

    images: Tensor
    labels: Tensor
    threat: Threat
    index: Any = 0
    progress: float = 0.0
    ids: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    log: Callable[..., None] = field(default_factory=Log)
    teacher: Callable[[Tensor], Tensor] = _no_teacher
