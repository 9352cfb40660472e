"""A plugin that makes a whole run take a fraction of a second, with many epochs and chunks to stop between."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import advbench

SHAPE, CLASSES = (1, 6, 6), 3


def blobs(split, _preprocessing=None):
    count, generator = {"train": 96, "test": 48}[split], torch.Generator().manual_seed(len(split))
    centres = torch.rand(CLASSES, *SHAPE, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % CLASSES
    noise = torch.rand(count, *SHAPE, generator=generator)
    return advbench.ArrayImages((255 * (0.4 * centres[labels] + 0.6 * noise)).to(torch.uint8), labels, CLASSES)


def network(shape, classes):
    body = nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), 16), nn.BatchNorm1d(16), nn.Tanh())
    return advbench.Network(body, shape, 16, classes)


class Noisy(advbench.Defense):
    """Trains on noisy images."""

    name = "noisy"
    strength: float = 1.0

    def loss(self, model, batch):
        return cross_entropy(model(batch.images + self.strength * batch.threat.noise(batch.images)), batch.labels)


class Flicker(nn.Module):
    """Its draws cannot be keyed by image, so they depend on how images are batched."""

    def __init__(self, network, rate):
        super().__init__()
        self.network, self.rate = network, rate

    def forward(self, images):
        return self.network(nn.functional.dropout(images, self.rate))


class Flickering(advbench.Defense):
    name = "flicker"
    rate: float = 0.05

    def wrap(self, network):
        return Flicker(network, self.rate)


class Nudge(advbench.Attack):
    name = "nudge"
    ranks = True
    chunk_size = 8
    steps: int = 2

    def __call__(self, target, images, labels, threat, randomness):
        points = threat.sample(images, randomness)
        for step in range(self.steps):
            _, gradient = target.gradient(points, advbench.margin, labels, randomness=randomness.fork(step), draws=2)
            points = threat.project(points + threat.eps * threat.direction(gradient), images)
        return points


class Stubborn(Nudge):
    """Its third chunk raises a flag, and on hearing of it the first raises another, so chunks take several rounds."""

    name = "stubborn"
    escalates = True
    chunk_size = 16

    def __call__(self, target, images, labels, threat, randomness):
        test_images = blobs("test").batch(range(48))[0].to(images.device)
        place = int((test_images == images[0]).flatten(1).all(1).nonzero()[0])
        if place >= 32:
            target.flags.add("odd")
        if place < 16 and "odd" in target.flags:
            target.flags.add("odder")
        return Nudge(1 + len(target.flags))(target, images, labels, threat, randomness.fork(len(target.flags)))


class Borrowed(Nudge):
    name = "borrowed"
    ranks = False
    black_box = True
    surrogate = "tiny-net"

    def applies(self, target):
        return target.surrogate is not None

    def __call__(self, target, images, labels, threat, randomness):
        return super().__call__(target.surrogate, images, labels, threat, randomness)


@advbench.hookimpl
def advbench_datasets():
    return [advbench.Dataset("blobs", blobs, {"linf": 0.06, "l2": 0.3})]


@advbench.hookimpl
def advbench_architectures():
    return [advbench.Architecture("tiny-net", network)]


@advbench.hookimpl
def advbench_recipes():
    return [advbench.Recipe("tiny", epochs=3, batch_size=32, lr=0.2)]


@advbench.hookimpl
def advbench_presets():
    return [advbench.Preset("tiny", "blobs", "tiny-net", "tiny")]


@advbench.hookimpl
def advbench_defenses():
    return [Noisy, Flickering]


@advbench.hookimpl
def advbench_attacks():
    return [Nudge, Stubborn, Borrowed]


@advbench.hookimpl
def advbench_suites():
    return [advbench.Suite("one", ["nudge"]), advbench.Suite("two", {"first": "nudge", "second": "stubborn"})]
