"""Tsuzuku and Sato's universal attacks: one wave, added to every channel of every image."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from advbench import (
    Attack,
    Goal,
    ImageSet,
    Oracle,
    Randomness,
    Target,
    Threat,
    per_image,
    predict,
    require,
    say,
)

SEARCH_IMAGES = 512
ROUNDS = ((8, 128), (64, 16))
"""How many images each early round of the search uses, and how many frequencies it keeps."""
PIXELS_PER_SAMPLE = 2**25
POSITIONS_PER_BLOCK = {"cpu": 2**18, "cuda": 2**23}


def patterns(frequencies: Tensor, shape: tuple[int, ...], threat: Threat, *, signed: bool = False) -> Tensor:
    """cos(θ + π/4), or its sign, at size eps, as F×C×H×W. θ is 2π(l·u/H + m·v/W) for each of F×2 frequencies (l, m).

    The wave is real because it pairs each frequency with its opposite, at the conjugate weight (Proposition 6).
    """
    channels, height, width = shape
    down = frequencies[:, 0, None] * torch.arange(height, device=frequencies.device) % height * width
    across = frequencies[:, 1, None] * torch.arange(width, device=frequencies.device) % width * height
    # Whole units make the cosine's zeros exact. A rising zero counts as positive, and a falling one as negative.
    eighth = height * width
    phase = 8 * (down[:, :, None] + across[:, None, :]) + eighth
    if signed:
        wave = torch.where((phase + 2 * eighth) % (8 * eighth) < 4 * eighth, 1.0, -1.0)
    else:
        wave = (phase % (8 * eighth) * (math.pi / (4 * eighth))).float().cos_()
    wave = wave[:, None].expand(-1, channels, -1, -1)
    return wave * per_image(threat.eps / threat.size(wave))


def random_signs(images: Tensor, threat: Threat) -> Tensor:
    """Noise of size eps, as large as the signed wave in both norms. Like the waves, it is the same for every seed."""
    signs = Randomness.for_images(images, 0).fork("noise").signs(*images.shape[1:])
    return signs * per_image(threat.eps / threat.size(signs))


def lattice(size: tuple[int, ...], limit: int, device: torch.device | None = None) -> tuple[Tensor, list[int]]:
    """Every frequency, or at most `limit` evenly spaced ones, with the spacing along each axis."""
    short, long = sorted(size)
    counts = {short: min(short, math.isqrt(limit))}
    counts.setdefault(long, min(long, limit // counts[short]))
    axes = [torch.arange(counts[side], device=device) * side // counts[side] for side in size]
    return torch.cartesian_prod(*axes), [math.ceil(side / counts[side]) for side in size]


class Sample:
    """Images, and what the model predicts for them. A random model meets the same draws with and without a change."""

    def __init__(self, model: Oracle | Target, images: Tensor, seed: int = 0) -> None:
        self.model, self.images, self.draws = model, images, Randomness.for_images(images, seed).fork("fool ratio")
        logits = model.logits(images, self.draws, 1)
        self.predictions = predict(logits)[0]
        self.leads = self._leads(logits, slice(None))[0]

    def _fooled(self, logits: Tensor, rows: slice) -> Tensor:
        return predict(logits) != self.predictions[rows]

    def _leads(self, logits: Tensor, rows: slice) -> Tensor:
        """How far the best other class is ahead of the first prediction."""
        return Goal().margins(logits, self.predictions[rows].clamp_min(0)).double()

    def least_sure(self, count: int) -> "Sample":
        return Sample(self.model, self.images[self.leads.neg().argsort(stable=True)[:count]])

    def fool_ratio(self, changes: Tensor) -> float:
        """The share of predictions that change, given one change for all images or one for each."""
        logits = self.model.logits((self.images + changes).clamp_(0, 1), self.draws, 1)
        return float(self._fooled(logits, slice(None)).double().mean())

    def _blocks(self, frequencies: Tensor, threat: Threat, signed: bool) -> Iterator[tuple[slice, slice, Tensor]]:
        """Logits as waves × images × classes. Few images are tried with many waves at once, to fill the batches."""
        count, *shape = self.images.shape
        room = max(8, POSITIONS_PER_BLOCK.get(self.images.device.type, 2**18) // math.prod(shape[1:]))
        step = max(1, room // count)
        for first in range(0, len(frequencies), step):
            waves = patterns(frequencies[first : first + step], tuple(shape), threat, signed=signed)
            for rows in (slice(start, start + room) for start in range(0, count, room)):
                points = (self.images[rows] + waves[:, None]).clamp_(0, 1)
                draws = Randomness(self.draws.keys[rows].repeat(len(waves)), self.draws.seed)
                logits = self.model.logits(points.flatten(0, 1), draws, 1)[0]
                yield slice(first, first + step), rows, logits.unflatten(0, points.shape[:2])

    def effects(
        self,
        frequencies: Tensor,
        threat: Threat,
        *,
        signed: bool = False,
        progress: Callable[[float], None] = lambda _fraction: None,
    ) -> tuple[Tensor, Tensor]:
        """For each frequency, the fool ratio, and how much the best other class gains on average, where it gains."""
        sums = torch.zeros(2, len(frequencies), dtype=torch.float64, device=self.images.device)
        for waves, rows, logits in self._blocks(frequencies, threat, signed):
            sums[0, waves] += self._fooled(logits, rows).sum(1)
            sums[1, waves] += (self._leads(logits, rows) - self.leads[rows]).nan_to_num(0, 0, 0).relu().sum(1)
            progress(waves.start / len(frequencies))
        ratios, gains = sums / len(self.images)
        return ratios, gains


def samples_of(model: Oracle | Target, images: ImageSet, seed: int, device: torch.device) -> Iterator[Sample]:
    """All the images, in pieces that fit in memory."""
    step = max(16, PIXELS_PER_SAMPLE // math.prod(images.shape))
    for start in range(0, len(images), step):
        yield Sample(model, images.batch(range(start, start + step), device)[0], seed)


def stand_in_images(count: int, like: Tensor) -> Tensor:
    """Seeded noise with the 1/f spectrum of photographs, for when there is no real image to choose a frequency on."""
    _, channels, height, width = like.shape
    white = torch.randn(count, channels, height, width, generator=torch.Generator().manual_seed(0))
    radius = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.fftfreq(width))
    pink = torch.fft.ifft2(torch.fft.fft2(white) / (radius + 1 / max(height, width))).real
    return (0.5 + 0.25 * pink / pink.std()).clamp(0, 1).to(like.device)


class _Pattern(Attack):
    black_box = True

    def serves(self, threat: Threat) -> bool:
        """The threat must admit a change to every pixel at once."""
        grey, small = torch.full((1, 1, 8, 8), 0.5), replace(threat, eps=0.1)
        change = random_signs(grey, small)
        return bool(change.all() and small.contains(grey + change, grey))


class SFA(_Pattern):
    """The single Fourier attack: one wave for all images, at the frequency that fools most often on other images."""

    name = "sfa"
    needs_spare = True
    # Each chunk repeats the search, so that its cost does not depend on what ran before it. Few chunks keep that cheap.
    chunk_size = 10_000
    signed: ClassVar[bool] = False
    frequencies: int = 1024

    def __post_init__(self) -> None:
        require(self.frequencies >= 1, f"{self.name}.frequencies must be at least 1, not {self.frequencies}.")

    def best_frequency(self, model: Oracle, images: Tensor, threat: Threat) -> Tensor:
        """A few images give no usable fool ratio, so the early rounds go by the margin on the least sure ones."""
        size, everything = images.shape[2:], Sample(model, images)
        candidates, spacing = lattice(size, self.frequencies, images.device)
        for count, keep in ROUNDS:
            sample = everything.least_sure(count)
            gains = sample.effects(candidates, threat, signed=self.signed)[1]
            candidates = candidates[gains.argsort(descending=True, stable=True)[:keep]]
            model.progress(1 - keep / 256)
        while max(spacing) > 1:
            spacing = [(gap + 1) // 2 for gap in spacing]
            around = torch.cartesian_prod(*(torch.tensor([0, -gap, gap]) for gap in spacing))
            nearby = ((candidates[0].cpu() + around) % torch.tensor(size)).to(images.device)
            best = nearby[sample.effects(nearby, threat, signed=self.signed)[1].argmax()]
            candidates = torch.cat([best[None], candidates[(candidates != best).any(1)]])
        return candidates[everything.effects(candidates, threat, signed=self.signed)[0].argmax()]

    def choose(self, model: Oracle, images: Tensor, threat: Threat) -> Tensor:
        """The frequency for each image, N×2, chosen without looking at that image.

        With no spare images, each half of the images gets the frequency that is best on the other half.
        """
        if spare := model.spare(SEARCH_IMAGES):
            return self.best_frequency(model, spare[0], threat).expand(len(images), 2)
        chosen = torch.zeros(len(images), 2, dtype=torch.long, device=images.device)
        # The halves go by the pixels, so that copies of an image fall in the same one.
        lots = Randomness.for_images(images, 0).fork("halves").uniform()
        for half in (lots < 0.5, lots >= 0.5):
            if half.any():
                others = images[~half][lots[~half].argsort()[:SEARCH_IMAGES]]
                if len(others) < ROUNDS[0][0]:
                    others = torch.cat([others, stand_in_images(ROUNDS[0][0] - len(others), images)])
                chosen[half] = self.best_frequency(model, others, threat)
        return chosen

    def __call__(
        self, target: Oracle, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        chosen, which = self.choose(target, images, threat).unique(dim=0, return_inverse=True)
        waves = patterns(chosen, images.shape[1:], threat, signed=self.signed)[which]
        sample = Sample(target, images)
        noise = sample.fool_ratio(random_signs(images, threat))
        say(
            f"{self.name}: fool ratio {sample.fool_ratio(waves):.1%} on {len(images):,} correctly classified images, "
            f"against {noise:.1%} for random noise of the same size"
        )
        return (images + waves).clamp_(0, 1)


class SSFA(SFA):
    """The signed single Fourier attack: the same wave, squared off to ±eps."""

    name = "ssfa"
    signed = True


class Noise(_Pattern):
    """One draw of random signs at size eps: the baseline that a universal attack has to beat."""

    name = "noise"

    def __call__(
        self, target: Oracle, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        return (images + random_signs(images, threat)).clamp_(0, 1)
