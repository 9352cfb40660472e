"""Peers for L1, L0, patches and smallest radii. Each returns adversarial images. All but Sparse-RS are libraries'."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import MagicMock

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

QUERIES, STEPS = 10_000, 1000


def autoattack_l1(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    library = AutoAttack(model, norm="L1", eps=eps, seed=0, device=images.device, version="standard")
    return library.run_standard_evaluation(images, labels)[0]


def smallest_radius_attacks(norm: str) -> dict[str, Callable[..., Tensor]]:
    """adv-lib's best by AttackBench, at 1,000 steps. It imports a plotting server that it does not need."""
    sys.modules.setdefault("visdom", MagicMock())
    from adv_lib import attacks
    from adv_lib.attacks.auto_pgd import minimal_apgd

    order = float(norm[1:])
    found: dict[str, Any] = {"FMN": partial(attacks.fmn, norm=order, steps=STEPS, α_init=10 if norm == "linf" else 1)}
    if norm == "linf":
        bisection = {"binary_search_steps": 10, "n_iter": 12, "targeted_version": True}
        found["APGD-T"] = lambda model, images, labels: minimal_apgd(
            model, images, labels, order, 0.5 if images.shape[1] == 1 else 16 / 255, **bisection
        )
    if norm == "l2":
        found["DDN"] = partial(attacks.ddn, steps=STEPS, levels=None)
    if norm == "l1":
        found["PDPGD"] = partial(attacks.pdpgd, norm=order, num_steps=STEPS)
    return {"σ-zero": partial(attacks.sigma_zero, num_steps=STEPS)} if norm == "l0" else found


@torch.no_grad()
def _random_search(
    model: nn.Module, images: Tensor, labels: Tensor, state: list[Tensor], change: Any, paint: Any
) -> Tensor:
    """Keep `change(state, share)` where it lowers the margin. An image leaves once it is broken."""
    found, margins = images.clone(), torch.full((len(images),), torch.inf)
    rows = (model(images).argmax(1) == labels).nonzero()[:, 0]
    for query in range(QUERIES):
        share = 0.3 / 2 ** sum(query > each for each in (50, 200, 500, 1000, 2000, 4000, 6000, 8000))
        tried = change([each[rows] for each in state], share, query)
        logits = model(points := paint(images[rows], *tried))
        margin = logits.gather(1, own := labels[rows, None])[:, 0] - logits.scatter(1, own, -torch.inf).amax(1)
        won = rows[better := margin <= margins[rows]]
        found[won], margins[won] = points[better], margin[better]
        for kept, new in zip(state, tried, strict=True):
            kept[won] = new[better]
        if not len(rows := rows[margins[rows] >= 0]):
            break
    return found


def sparse_rs_pixels(model: nn.Module, images: Tensor, labels: Tensor, pixels: int) -> Tensor:
    """Our rewrite of Sparse-RS (Croce et al., 2022), from its description."""
    count, channels, area = len(images), images.shape[1], images[0, 0].numel()

    def change(state: list[Tensor], share: float, _query: int) -> list[Tensor]:
        places, colours = state
        swapped = torch.randperm(pixels)[: max(1, round(share * pixels))]
        places[:, swapped] = torch.randint(area, (len(places), len(swapped)))
        colours[:, :, swapped] = torch.randint(2, (len(places), channels, len(swapped))).float()
        return state

    def paint(clean: Tensor, places: Tensor, colours: Tensor) -> Tensor:
        return clean.flatten(2).scatter(2, places[:, None].expand_as(colours), colours).view_as(clean)

    state = [torch.randint(area, (count, pixels)), torch.randint(2, (count, channels, pixels)).float()]
    return _random_search(model, images, labels, state, change, paint)


def sparse_rs_patch(model: nn.Module, images: Tensor, labels: Tensor, side: int) -> Tensor:
    """One query in four moves the patch, by less and less. The others paint a square within it."""
    count, channels, height, width = images.shape
    room = torch.tensor([height - side, width - side])

    def change(state: list[Tensor], share: float, query: int) -> list[Tensor]:
        corner, content = state
        if query % 4 == 0:
            reach = max(1, round(0.75 * height * (1 - query / QUERIES)))
            return [(corner + torch.randint(-reach, reach + 1, corner.shape)).clamp_min(0).minimum(room), content]
        square = max(1, round(side * math.sqrt(share)))
        top, left = torch.randint(side - square + 1, (2,)).tolist()
        content[:, :, top : top + square, left : left + square] = torch.randint(2, (len(content), channels, 1, 1))
        return state

    def paint(clean: Tensor, corner: Tensor, content: Tensor) -> Tensor:
        offsets = (torch.arange(side)[:, None] * width + torch.arange(side)).flatten()
        places = (corner[:, :1] * width + corner[:, 1:] + offsets)[:, None].expand(-1, channels, -1)
        return clean.flatten(2).scatter(2, places, content.flatten(2)).view_as(clean)

    state = [(torch.rand(count, 2) * (room + 1)).long(), torch.randint(2, (count, channels, side, side)).float()]
    return _random_search(model, images, labels, state, change, paint)
