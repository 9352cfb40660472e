"""The filtering method of the PhaseAT paper's appendix A: a function's low part is its Gaussian average over images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advbench import ImageSet, InputError

PAPER_DELTA = 3.0
PROBE_IMAGES = 256
CALIBRATED_SELF_WEIGHT = 0.1
BLOCK_IMAGES = 2048
BLOCK_PIXELS = 2**25


def block_size(images: ImageSet) -> int:
    return max(1, min(BLOCK_IMAGES, BLOCK_PIXELS // math.prod(images.shape)))


def _points(images: ImageSet, rows: Tensor | range, device: torch.device | None) -> Tensor:
    # Distances come from inner products, which lose fewer digits around the middle of [0, 1].
    return images.batch(rows, device)[0].flatten(1) - 0.5


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    squares = first.square().sum(1, keepdim=True) + second.square().sum(1)
    return squares.addmm_(first, second.T, alpha=-2).clamp_(min=0)


def _weights(distances: Tensor, sharpness: float) -> Tensor:
    # The floor keeps denormal numbers, which are very slow, out of the products that follow.
    return distances.mul(-sharpness).clamp_(min=-50).exp_()


@dataclass(frozen=True)
class Neighbourhood:
    """The squared distances from a few of the images to all of them, which is enough to judge a kernel."""

    distances: Tensor

    @classmethod
    def of(cls, images: ImageSet, device: torch.device | None = None) -> "Neighbourhood":
        step = block_size(images)
        rows = torch.linspace(0, len(images) - 1, min(PROBE_IMAGES, step, len(images))).round().long()
        probe = _points(images, rows, device)
        blocks = (_points(images, range(start, start + step), device) for start in range(0, len(images), step))
        distances = torch.cat([_squared_distances(probe, block) for block in blocks], 1)
        distances[torch.arange(len(rows)), rows] = 0
        return cls(distances)

    def self_weight(self, scale: float, delta: float = PAPER_DELTA) -> float:
        """The median image's share in its own low part: 1 if the filter is the identity, 1/N if it is the mean."""
        return float(_weights(self.distances, scale**2 / (2 * delta)).sum(1).reciprocal().median())

    def calibrated_scale(self) -> float:
        """The factor on pixels at which, with the paper's δ, the median image makes a tenth of its own low part."""
        low, high = 1e-4, 1e4
        for _ in range(20):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.self_weight(middle) < CALIBRATED_SELF_WEIGHT else (low, middle)
        return float(f"{high:.3g}")

    def check(self, scale: float, delta: float) -> None:
        """Refuse a kernel that leaves nothing in one of the two parts."""
        weight, count = self.self_weight(scale, delta), self.distances.shape[1]
        if weight > 0.9:
            fault = f"the identity: the median image is {weight:.2%} of its own low part, which leaves no high part"
            remedy = "Lower frequency-errors.scale or raise frequency-errors.delta"
        elif weight < 2 / count:
            fault = f"nearly a plain mean of all {count:,} images, so the low part is a constant"
            remedy = "Use more images, raise frequency-errors.scale or lower frequency-errors.delta"
        else:
            return
        raise InputError(
            f"With δ = {delta:g} and pixels scaled by {scale:g}, the filter is {fault}. {remedy}. "
            "With neither option set, the scale is chosen to suit the images."
        )


def low_part(
    images: ImageSet,
    values: Tensor,
    scale: float,
    delta: float = PAPER_DELTA,
    progress: Callable[[float], None] = lambda _fraction: None,
) -> Tensor:
    """Equation A.1 for each column of N×K `values`. Only one block of the N×N kernel exists at a time."""
    step, device = block_size(images), values.device
    columns = torch.cat([values.float(), torch.ones_like(values[:, :1], dtype=torch.float32)], 1)
    sums = torch.zeros_like(columns, dtype=torch.float64)
    for start in range(0, len(images), step):
        rows, points = slice(start, start + step), _points(images, range(start, start + step), device)
        # The kernel is symmetric, so each block above the diagonal also serves as its mirror image.
        for other in range(start, len(images), step):
            others = slice(other, other + step)
            distances = _squared_distances(points, _points(images, range(other, other + step), device))
            weights = _weights(distances.fill_diagonal_(0) if other == start else distances, scale**2 / (2 * delta))
            sums[rows] += weights @ columns[others]
            if other != start:
                sums[others] += weights.T @ columns[rows]
        progress(1 - max(0, 1 - rows.stop / len(images)) ** 2)
    return sums[:, :-1] / sums[:, -1:]


def split_errors(
    images: ImageSet,
    targets: Tensor,
    outputs: list[Tensor],
    scale: float,
    delta: float = PAPER_DELTA,
    progress: Callable[[float], None] = lambda _fraction: None,
) -> list[tuple[float, float]]:
    """e_low and e_high (equations A.3 and A.4) for each of the N×C `outputs`, in one pass over the kernel."""
    # The filter is linear, so the parts of an error are the errors of the parts.
    values = torch.stack([targets, *(targets - output for output in outputs)], 1)
    low = low_part(images, values.flatten(1), scale, delta, progress).view(values.shape)
    sizes = torch.stack([torch.linalg.vector_norm(part, dim=(0, 2)) for part in (low, values - low)], 1)
    if sizes[0, 1] < 1e-3 * sizes[0, 0]:
        raise InputError(
            "The labels have no high part: every image's neighbours share its class, so e_high would be 0/0. "
            "Use images of several classes, or raise frequency-errors.delta."
        )
    return [(e_low, e_high) for e_low, e_high in (sizes[1:] / sizes[0]).tolist()]
