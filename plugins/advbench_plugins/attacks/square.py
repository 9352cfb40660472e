"""The Square attack (Andriushchenko et al., 2020): a random search over square patches.

It is written here because the library's version draws by batch, so that an image's verdict depends on its neighbours.
"""

import bisect
import math
import random
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from advbench import Attack, Oracle, Peak, Randomness, Threat, Walk, climb, margin, per_image, require

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
SIGNS_DRAWN_AHEAD = 100
Window = tuple[slice, slice, slice, slice]


class Square(Attack):
    """Square, which sees only the model's scores."""

    name = "square"
    black_box = True
    queries: int = 5000

    def __post_init__(self) -> None:
        require(self.queries >= 1, f"square.queries must be at least 1, not {self.queries}.")

    def __call__(
        self, target: Oracle, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        return square(target, images, labels, threat, randomness, self.queries, progress=target.progress).points


def square(
    oracle: Oracle,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    randomness: Randomness,
    queries: int,
    *,
    pace: float = 1.0,
    start: Tensor | None = None,
    progress: Callable[[float], None] = lambda _fraction: None,
) -> Peak:
    """`pace` speeds up the shrinking of the patches, so that a short search still ends on small ones."""
    shared, (_, channels, height, width) = randomness.shared(), images.shape

    def rule(walk: Walk, step: int) -> Tensor:
        if step % SIGNS_DRAWN_AHEAD == 0:
            walk.memory["signs"] = randomness[walk.rows].fork("signs", step).signs(SIGNS_DRAWN_AHEAD, channels, 1, 1)
            progress(step / queries)
        side = round(math.sqrt(0.8 / 2 ** bisect.bisect_left(HALVINGS, step * pace) * height * width))
        signs = walk.memory["signs"][:, step % SIGNS_DRAWN_AHEAD]
        if threat.norm == "linf":
            return _repaint(walk, images, signs, _window(shared, max(side, 1), height, width))
        windows = [_window(shared, max(side, 3) | 1, height, width) for _ in range(2)]
        return _move_mass(walk, images[walk.rows], signs, windows, transposed=shared.random() < 0.5)

    if start is None:
        start = threat.project(images + threat.eps * _first_pattern(images, threat, randomness.fork("start")), images)
    return climb(
        oracle, images, labels, threat, randomness, loss=margin, rule=rule, steps=queries - 1, start=start, draws=1
    )


def _window(shared: random.Random, side: int, height: int, width: int) -> Window:
    side = min(side, height, width)
    top, left = shared.randint(0, height - side), shared.randint(0, width - side)
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _first_pattern(images: Tensor, threat: Threat, randomness: Randomness) -> Tensor:
    """Vertical stripes for L∞, and a tiling of bumps for L2."""
    _, channels, height, width = images.shape
    if threat.norm == "linf":
        return randomness.signs(channels, 1, width)
    side = max(1, min(height, width) // 5)
    signs, bump = randomness.signs(channels, height // side, width // side), _bump(side).to(images.device)
    turned = randomness.fork("turn").uniform(1, height // side, width // side) < 0.5
    tiles = torch.kron(signs * turned, bump.T.contiguous()) + torch.kron(signs * ~turned, bump)
    rows, columns = height % side, width % side
    return threat.direction(
        torch.nn.functional.pad(tiles, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
    )


def _repaint(walk: Walk, images: Tensor, signs: Tensor, window: Window) -> Tensor:
    proposal, clean, step = walk.best.clone(), images[window][walk.rows], signs * walk.threat.eps
    # A patch that is already there would waste the query, so it takes the opposite signs.
    unchanged = ((clean + step).clamp_(0, 1) - proposal[window]).abs_().amax((1, 2, 3), keepdim=True) < 1e-7
    proposal[window] = clean + torch.where(unchanged, -step, step)
    return proposal


@cache
def _bump(side: int) -> Tensor:
    """Two opposed mounds of concentric rectangles, with unit norm."""

    def mound(rows: int) -> Tensor:
        ring = torch.maximum((torch.arange(rows) - rows // 2).abs()[:, None], (torch.arange(side) - side // 2).abs())
        heights = (1 / torch.arange(1, max(rows, side) // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)[ring]
        return heights / heights.norm()

    bump = torch.cat([mound(side // 2), -mound(side - side // 2)])
    return bump / bump.norm()


def _move_mass(walk: Walk, clean: Tensor, signs: Tensor, windows: list[Window], *, transposed: bool) -> Tensor:
    """Empty the second window, and spend what it held, with any unused radius, on a bump in the first."""

    def mass(values: Tensor) -> Tensor:
        return values.square().sum((2, 3), keepdim=True)

    (filled, emptied), eps, change = windows, walk.threat.eps, walk.best - clean
    unused = per_image(eps**2 - walk.threat.size(change).square()).clamp_min(0) / clean.shape[1]
    old = change[filled].clone()
    change[filled] = 0
    budget = mass(old) + mass(change[emptied]) + unused
    bump = _bump(old.shape[2]).to(clean.device)
    patch = signs * (bump.T if transposed else bump) + old / (mass(old).sqrt() + 1e-12)
    change[emptied] = 0
    change[filled] = patch * (budget / (mass(patch) + 1e-24)).sqrt()
    return change.mul_(per_image(eps / walk.threat.size(change).clamp_min(1e-12))).add_(clean)
