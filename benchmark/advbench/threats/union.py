"""Several threats at once. An image is robust only if it withstands each."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from advbench.base.numbers import format_eps
from advbench.threats.threat import Threat, per_image


@dataclass(frozen=True)
class Union(Threat):
    """Its members are attacked one by one. Sizes are in units of their radii, so its own is 1."""

    name = "union"
    parts: tuple[Threat, ...] = ()

    @property
    def members(self) -> tuple[Threat, ...]:
        return self.parts

    @property
    def norm(self) -> str:
        return "+".join(each.norm for each in self.parts)

    @property
    def record(self) -> dict[str, Any]:
        return super().record | {"eps": "+".join(format_eps(each.eps) for each in self.parts)}

    def scaled(self, factor: float) -> Self:
        return replace(self, parts=tuple(each.scaled(factor) for each in self.parts))

    def size(self, change: Tensor) -> Tensor:
        return torch.stack([each.size(change) / each.eps for each in self.parts]).amin(0)

    def contains(self, points: Tensor, images: Tensor) -> Tensor:
        return torch.stack([each.contains(points, images) for each in self.parts]).any(0)

    def direction(self, gradient: Tensor) -> Tensor:
        return self.parts[0].eps * self.parts[0].direction(gradient)

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        return torch.where(per_image(self.contains(points, images)), points, self.parts[0].project(points, images))
