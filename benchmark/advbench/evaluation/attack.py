"""The contracts of attacks and suites."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from advbench.base.options import Configurable, changed_options
from advbench.base.randomness import Randomness
from advbench.data.corruptions import Corruptions
from advbench.data.image_set import ImageSet
from advbench.threats.threat import Threat

DEFAULT_SUITE = "fast"


class Attack(Configurable):
    """Proposes one image for each input, and reports no accuracy: the judge does that."""

    version: ClassVar[int] = 1
    """Raise it whenever the attack would propose other images."""
    black_box: ClassVar[bool] = False
    """If true, the attack gets an `Oracle`, which has no gradients to give, in place of the `Target`."""
    ranks: ClassVar[bool] = False
    """True for a white-box search thorough enough to put a model on the overall board. If the model has no
    gradients, it must be one that `escalates`."""
    surrogate: ClassVar[str | None] = None
    """The architecture to train as `target.surrogate`, unless the user brings a model."""
    needs_spare: ClassVar[bool] = False
    """True if the attack calls `target.spare()`. Its results then depend on those images too."""
    escalates: ClassVar[bool] = False
    """True if the attack tries harder for flags already in `target.flags`. Every chunk then gets every flag."""
    follows_goal: ClassVar[bool] = False
    """True if it reads the labels only through `target.goal`. No other attack is targeted, or ranks under a goal."""
    minimal: ClassVar[bool] = False
    """True if it looks for each image's smallest break. Its threat then has an infinite radius."""
    chunk_size: ClassVar[int] = 250
    """How many test images make one call, and so one unit of resuming and sharding."""

    def serves(self, threat: Threat) -> bool:
        """Under any other threat, the attack's column stays empty."""
        return True

    def applies(self, target: Any) -> bool:
        """Where this is false, the attack's column stays empty."""
        return True

    def __call__(self, target: Any, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness) -> Tensor:
        raise NotImplementedError


def as_attack(function: Callable[[Any, Tensor, Tensor, float], Tensor]) -> type[Attack]:
    """An attack named after `function(model, images, labels, eps)`. What that returns is brought within the threat."""

    def call(_self: Attack, target: Any, images: Tensor, labels: Tensor, threat: Threat, _randomness: Any) -> Tensor:
        found = function(target, images.clone(), labels.clone(), threat.eps).detach().to(images)
        return threat.repaired(found, images)

    members = {
        "name": function.__name__,
        "__call__": call,
        "__module__": function.__module__,
        "__doc__": function.__doc__,
    }
    return type(function.__name__, (Attack,), members)


@dataclass(frozen=True)
class Suite:
    """A list of attacks. As a mapping, it gives the attack behind each column.

    In place of attacks it may have `corrupt(data set's name, test images)`.
    """

    name: str
    attacks: Sequence[str] | Mapping[str, str]
    description: str = ""
    corrupt: Callable[[str, ImageSet], Corruptions] | None = None

    @property
    def columns(self) -> dict[str, str]:
        return dict(self.attacks) if isinstance(self.attacks, Mapping) else {name: name for name in self.attacks}


@dataclass(frozen=True)
class Search:
    """An attack with its options, on the model or on one of its views."""

    attack: Attack
    view: str = ""

    @property
    def name(self) -> str:
        return f"{self.attack.name}@{self.view}" if self.view else self.attack.name

    @property
    def options(self) -> list[str]:
        return changed_options(self.attack, type(self.attack)(), f"{self.attack.name}.")
