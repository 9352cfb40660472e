"""Propose views of a model, from what it does on a few images. Whatever fails along the way is dropped."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from advbench import log_if_probabilities, predict
from advbench_plugins.attacks.views.inner_networks import Mean, innermost_networks, ways_to_call
from advbench_plugins.attacks.views.traced import LAYOUTS, Readout, Trace, Traced

LEAST_AGREEMENT = 0.45
"""The share of images on which inner logits must name the model's own class."""
SAME_GRADIENT = 0.995
MOST_WIDTHS = 4


class Proposal(NamedTuple):
    """`copies` is how many images' worth of memory one image takes."""

    module: nn.Module
    copies: int = 1
    looks_inside: bool = True


class Discovery:
    """`model` returns logits. `is_plain` is true if the images reach them by one path, which autograd follows truly."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self.model, self.images = model, images
        self.readouts: dict[str, Readout] = {}
        self.widths: list[int] = []
        self.is_plain, self.is_cut, self.copies, self.passes = False, True, 2, 0
        with suppress(Exception), torch.enable_grad():
            self._trace()

    def _agreement(self, logits: Tensor) -> float:
        classes = predict(logits) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
        return float((classes == self.predictions).double().mean())

    def _gradient(self, logits: Tensor, point: Tensor) -> Tensor:
        """Of the gap between two classes, scaled to length 1 for each image."""
        if not logits.requires_grad:
            return torch.zeros_like(point).flatten(1)
        gap = logits[:, 0] - logits[:, 1] if logits.shape[1] > 1 else -logits[:, 0]
        gradient = torch.autograd.grad(gap.sum(), point, retain_graph=True, materialize_grads=True)[0]
        return functional.normalize(gradient.flatten(1).double(), eps=1e-300).nan_to_num(0)

    def _trace(self) -> None:
        point = self.images.clone().requires_grad_()
        # A random model is to draw alike in both calls.
        with torch.random.fork_rng([point.device] if point.is_cuda else []):
            logits = self.model(point)
        self.predictions = predict(logits.detach())
        self.widths = [classes := logits.shape[1]]
        (replay, *_), readouts = (trace := Trace(self.model, point)).replays(classes), {"output": Readout(classes)}
        # A model that gives only labels, or one logit, has heads of another width.
        for width in list(dict.fromkeys([classes, *reversed(replay.heads.widths)]))[:MOST_WIDTHS]:
            if found := self._heads(trace, width):
                readouts, replay = found | readouts, trace.replays(width)[0]
                self.widths.append(width)
                break
        self.copies = 2 * max(1, sum(map(len, replay.heads)) // replay.count)
        gradients: list[Tensor] = []
        for name, readout in readouts.items():
            with suppress(RuntimeError):
                gradient = self._gradient(readout(trace), point)
                if gradient.any() and not any(_is_same(gradient, other) for other in gradients):
                    self.readouts[name] = readout
                    gradients.append(gradient)
        own = self._gradient(log_if_probabilities(logits), point)
        self.passes += len(point) * (4 + len(readouts))
        self.is_cut = bool(replay.cuts) or not any(map(partial(_is_same, own), gradients))
        self.is_plain = not self.is_cut and len(replay.heads) <= 1 and len(gradients) == 1

    def _heads(self, trace: Trace, width: int) -> dict[str, Readout]:
        def agreeing(places: tuple[int, ...] | None) -> Readout | None:
            scores = {}
            for readout in (Readout(width, layout, places) for layout in LAYOUTS):
                with suppress(RuntimeError, ValueError):
                    scores[readout] = self._agreement(readout(trace))
            best = max(scores, key=scores.__getitem__, default=None)
            return best if best and scores[best] >= LEAST_AGREEMENT else None

        count = len(trace.replays(width)[0].heads)
        sound = tuple(place for place in range(count) if agreeing((place,))) if count <= 64 else ()
        found = {"heads": agreeing(sound if 0 < len(sound) < count else None)}
        if count > 1:
            found |= {"last head": agreeing((-1,)), "first head": agreeing((0,))}
        return {name: readout for name, readout in found.items() if readout}

    def softened(self) -> dict[str, Proposal]:
        """The model with wide slopes in place of its curved steps, such as ReLUs."""
        readout = next(iter(self.readouts.values()), Readout(self.widths[0]) if self.widths else None)
        return {"softened": Proposal(Traced(self.model, readout, soften=True), self.copies)} if readout else {}

    def traced(self) -> dict[str, Proposal]:
        """The model with every cut in its gradient mended, read at its output and at its heads."""
        found = {} if self.is_plain else self.readouts
        return {name: Proposal(Traced(self.model, readout), self.copies) for name, readout in found.items()}

    def inner(self) -> dict[str, Proposal]:
        """The mean of the networks inside, with nothing around them."""
        with suppress(Exception), torch.no_grad():
            members = []
            for network, seen in innermost_networks(self.model, self.images, self.widths).items():
                scores = {way: self._agreement(way(self.images)) for way in ways_to_call(network, seen, self.images)}
                # The plainest way that does about as well as any.
                way = next(way for way, score in scores.items() if score >= max(scores.values()) - 0.07)
                if scores[way] >= LEAST_AGREEMENT and network not in (self.model, *self.model.children()):
                    members.append(way)
            if members:
                within = Discovery(mean := Mean(members), self.images)
                traced = {} if not within.is_cut else dict(list(within.traced().items())[:1])
                return {"inner": Proposal(mean, looks_inside=False)} | {
                    f"inner {name}": each for name, each in traced.items()
                }
        return {}


def _is_same(first: Tensor, second: Tensor) -> bool:
    """An image on which neither has a gradient says nothing."""
    cosines = (first * second).sum(1)[first.any(1) | second.any(1)]
    return bool((cosines > SAME_GRADIENT).all())
