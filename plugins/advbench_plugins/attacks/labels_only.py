"""An attack that needs only labels. It keeps a wrong point on a ray from each image, and turns the ray to shorten it.

Signs are searched first, coarse to fine, as in RayS (Chen and Gu, 2020). The ray then follows an estimate of the
boundary's normal, made from the labels of random points around it, as in HopSkipJump (Chen et al., 2020).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from advbench import Attack, Oracle, Randomness, Threat, per_image, predict, require

SIGNS_BEFORE_NORMALS = 0.05
PROBES, PROBES_AT_ONCE = 96, 16
PROBE_SIZE, FINEST_PROBE = 0.5, 48
HALVINGS = 7
VOTES, FINAL_VOTES = 3, 15
PIXELS_AT_ONCE = 2**23


class LabelsOnly(Attack):
    """A search that sees only the predicted class."""

    name = "labels_only"
    follows_goal = True
    black_box = True
    queries: int = 5000

    def __post_init__(self) -> None:
        require(self.queries >= 1, f"labels_only.queries must be at least 1, not {self.queries}.")

    def serves(self, threat: Threat) -> bool:
        return Rays.can_serve(threat)

    def __call__(
        self, target: Oracle, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        rays = Rays(target, images, labels, threat, randomness)
        rays.search(self.queries, target.progress)
        return rays.within_threat()


class Rays:
    """`radii` is how far along its direction each image is known to break. It is infinite until a break is found."""

    def __init__(self, oracle: Oracle, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness) -> None:
        self.oracle, self.images, self.labels, self.threat = oracle, images, labels, threat
        self.randomness, self.queries = randomness, 0
        self.directions = threat.direction(torch.ones_like(images))
        self.radii = torch.full((len(images),), torch.inf, device=images.device)
        self.longest = float(threat.size(self.directions[:1].sign()))

    @staticmethod
    def can_serve(threat: Threat) -> bool:
        """Sizes must grow in proportion along a ray."""
        direction = threat.direction(torch.ones(1, 1, 8, 8))
        return not threat.sparse and math.isclose(float(threat.size(direction / 2)), 0.5, rel_tol=1e-3)

    def points(self, rows: Tensor | slice, radii: Tensor, directions: Tensor | None = None) -> Tensor:
        directions = self.directions[rows] if directions is None else directions
        return torch.addcmul(self.images[rows], per_image(radii), directions).clamp_(0, 1)

    def within_threat(self) -> Tensor:
        """A deterministic model's break is kept as it was found. A random model errs more often further out."""
        radii = self.radii.clamp_max(self.threat.eps).clamp_min(self.threat.eps * self.oracle.randomized)
        return self.threat.project(self.points(slice(None), radii), self.images)

    def is_wrong(self, rows: Tensor, points: Tensor, votes: int = VOTES) -> Tensor:
        """By a majority of draws, if the model is random."""
        self.queries += 1
        logits = self.oracle.logits(points, self.randomness[rows].fork("query", self.queries), votes)
        return self.oracle.goal.is_safe(predict(logits), self.labels[rows]).float().mean(0) < 0.5

    @property
    def is_open(self) -> Tensor:
        # Luck shortens a random model's rays, so one is not finished until it is well inside.
        return self.radii > self.threat.eps / (1 + self.oracle.randomized)

    def offer(self, rows: Tensor, directions: Tensor, votes: int = VOTES, widest: float = 1) -> Tensor:
        """Find where these rays break, up to `widest` times the best so far, and keep the shorter ones."""
        far = (widest * self.radii[rows]).clamp_max(self.longest)
        breaks = self.is_wrong(rows, self.points(rows, far, directions), votes)
        near = torch.where(self.radii[rows].isinf(), 0, far / widest / 2)
        for _ in range(HALVINGS + 3 * bool(self.radii[rows].isinf().any())):
            middle = (near + far) / 2
            wrong = self.is_wrong(rows, self.points(rows, middle, directions), votes)
            near, far, breaks = torch.where(wrong, near, middle), torch.where(wrong, middle, far), breaks | wrong
        shorter = breaks & (far < self.radii[rows])
        self.radii[rows[shorter]], self.directions[rows[shorter]] = far[shorter], directions[shorter]
        return far

    def search(self, queries: int, progress: Callable[[float], None] = lambda _fraction: None) -> None:
        # Where only the signs of a gradient count, as in a box, searching them is all there is to do.
        ramp = torch.linspace(1, 2, self.images[0].numel()).view(1, *self.images.shape[1:])
        is_box = torch.equal(self.threat.direction(ramp), self.threat.direction(ramp.sign()))
        share = 1 if is_box else SIGNS_BEFORE_NORMALS
        self._flip_signs(max(round(share * queries), min(queries, 50)), lambda done: progress(share * done))
        rounds = round((1 - share) * queries / (PROBES + HALVINGS + 1))
        normals, radii = _unit(self.directions), self.radii.clone()
        for number in range(rounds):
            rows = (self.is_open & self.radii.isfinite()).nonzero()[:, 0]
            for part in (
                rows.split(max(1, PIXELS_AT_ONCE // PROBES_AT_ONCE // self.images[0].numel())) if len(rows) else ()
            ):
                turn = self._turn(part, normals[part], radii[part], number)
                normals[part] = _unit(normals[part] + turn * 0.8 / (1 + number) ** 0.4)
                radii[part] = self.offer(part, self.threat.direction(normals[part]), widest=1.5)
            progress(share + (1 - share) * number / rounds)
        if self.oracle.randomized:
            self.radii.fill_(torch.inf)
            self.offer(torch.arange(len(self.images), device=self.images.device), self.directions.clone(), FINAL_VOTES)

    def _flip_signs(self, queries: int, progress: Callable[[float], None]) -> None:
        """Each image tries its next block of pixels on a slightly shorter ray, and after a success shortens it more."""
        size, device = self.images[0].numel(), self.images.device
        signs, places = self.directions.sign().flatten(1), torch.arange(size, device=device)
        signs[signs == 0] = 1
        # Block 1 is the whole image, and blocks 2k and 2k + 1 are the halves of block k. Block 0 is empty.
        blocks, streaks = (torch.zeros(len(signs), dtype=torch.long, device=device) for _ in range(2))
        for query in range(queries):
            if not len(rows := self.is_open.nonzero()[:, 0]):
                break
            block, streak = blocks[rows, None], streaks[rows]
            level = 2 ** block.clamp_min(1).log2().long()
            flipped = (places * level // size == block - level) & (streak == 0)[:, None]
            tried = torch.where(flipped, -signs[rows], signs[rows])
            directions = self.threat.direction(tried.view(-1, *self.images.shape[1:]))
            shortening = torch.where(streak == 0, 0.999, 1 - (0.002 * 3.0**streak).clamp_max(0.3))
            radii = (self.radii[rows] * shortening).clamp_max(self.longest)
            wrong = self.is_wrong(rows, self.points(rows, radii, directions))
            won = rows[wrong]
            signs[won], self.radii[won], self.directions[won] = tried[wrong], radii[wrong], directions[wrong]
            streaks[rows] = (streak + 1) * wrong
            blocks[rows] = (block[:, 0] + ~wrong) % 2 ** size.bit_length()
            progress(query / queries)

    def _probes(self, normal: Tensor, randomness: Randomness) -> Tensor:
        """Images × probes of length 1. Like gradients, they are smooth, greyish, and large where the estimate is."""
        count, channels, *sides = normal.shape
        fine = [min(side, FINEST_PROBE) for side in sides]
        noise = randomness.normal(PROBES_AT_ONCE * channels, *fine)
        coarse = randomness.fork("coarse").normal(PROBES_AT_ONCE * channels, *(max(1, side // 3) for side in fine))
        noise += 0.5 * functional.interpolate(coarse, fine, mode="bilinear")
        noise = functional.interpolate(noise, sides, mode="bilinear").view(count, PROBES_AT_ONCE, channels, *sides)
        power = functional.avg_pool2d(functional.pad(normal.square().mean(1, keepdim=True), (3,) * 4), 7, 1)
        noise = (noise + noise.mean(2, keepdim=True)) * (power + 0.1 * power.mean((2, 3), keepdim=True))[:, None] ** 0.4
        return _unit(noise.flatten(0, 1)).view(noise.shape)

    def _turn(self, rows: Tensor, normal: Tensor, radii: Tensor, number: int) -> Tensor:
        """Which way the estimate of each normal is off, as a vector of about length 1."""
        ray, turn = per_image(radii) * self.threat.direction(normal), torch.zeros_like(normal)
        length, copies = PROBE_SIZE * per_image(ray.flatten(1).norm(dim=1)), rows.repeat_interleave(PROBES_AT_ONCE)
        for part in range(PROBES // PROBES_AT_ONCE):
            probes = self._probes(normal, self.randomness[rows].fork(number, part))
            probes -= (probes * normal[:, None]).sum((2, 3, 4), keepdim=True) * normal[:, None]
            points = torch.addcmul((self.images[rows] + ray).clamp_(0, 1)[:, None], length[:, None], probes)
            wrong = self.is_wrong(copies, points.clamp_(0, 1).flatten(0, 1)).view(len(rows), -1).float()
            share = wrong.mean(1, keepdim=True)
            turn += ((wrong - share)[..., None, None, None] * probes).sum(1)
            # The boundary is curved, so the centre moves until half of the probes are wrong.
            ray *= per_image(1 + (1 - 2 * share) / math.sqrt(normal[0].numel()))
        return turn / math.sqrt(PROBES / 4)


def _unit(values: Tensor) -> Tensor:
    return functional.normalize(values.flatten(1)).view(values.shape)
