"""What the analyses cost: python perf/analyses.py --model zoo.py:resnet2b

- spectrum: a 3×3 layer of 64 channels on 32×32 inputs, with and without its singular vectors.
- map: `fourier-map` on CIFAR-10, beside a plain loop over frequencies and beside its own forward passes alone.
- filter: the Gaussian filter on the CIFAR-10 training set, with how far it raises the process's peak memory.
- scaling: the median image's share in its own low part at δ = 3, for several scalings of the pixels.
"""

import argparse
import resource
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import advbench
from advbench.runs.planning import plan
from advbench_plugins.analyses.convolution import Convolution
from advbench_plugins.analyses.fourier_map import FourierMap
from advbench_plugins.analyses.gaussian_filter import Neighbourhood, low_part
from advbench_plugins.attacks.fourier import lattice, patterns
from cases import timed


def spectrum(_options: argparse.Namespace) -> None:
    layer = Convolution.of(torch.nn.Conv2d(64, 64, 3, padding=1))
    for vectors in (False, True):
        seconds = min(timed(partial(layer.svd, (32, 32), vectors=vectors))[0] for _ in range(2))
        print(f"spectrum, values {'and vectors' if vectors else 'only'}: {seconds:.2f} s")


def fourier_map(options: argparse.Namespace) -> None:
    (experiment,) = plan(advbench.Request(model=options.model, dataset="cifar10", n=options.n, device="cpu"))
    model, (images, labels) = experiment.model.module, experiment.test_set.batch(range(options.n))
    threat, frequencies = experiment.threats[0], lattice((32, 32), 1024)[0]

    @torch.no_grad()
    def plain_loop() -> list[float]:
        clean = model(images).argmax(1)
        waves = (patterns(frequency[None], images.shape[1:], threat) for frequency in frequencies)
        return [100 * float((model((images + wave).clamp(0, 1)).argmax(1) != clean).double().mean()) for wave in waves]

    inside: list[float] = []
    forward = advbench.Target.logits

    def clocked(*arguments: Any) -> Any:
        seconds, logits = timed(lambda: forward(*arguments))
        inside.append(seconds)
        return logits

    def whole_map(**settings: Any) -> Any:
        return advbench.analyze_model(FourierMap.name, model, images, labels, threat.eps, device="cpu", **settings)

    whole_map(options={"fourier-map.frequencies": 1})
    with patch.object(advbench.Target, "logits", clocked):
        seconds, findings = timed(whole_map)
    plain, ratios = timed(plain_loop)
    gap = (findings.table["fool_ratio"] - ratios).abs().max()
    print(f"map of {options.n} images: {seconds:.2f} s, of which {sum(inside) / seconds:.0%} is forward passes")
    print(f"plain loop: {plain:.2f} s, so the map costs {seconds / plain:.2f} of it; they differ by {gap:.2f} points")


def gaussian_filter(options: argparse.Namespace) -> None:
    images = advbench.Registry().dataset("cifar10").load("train", None)
    images = images if options.images >= len(images) else images.subset(torch.arange(options.images))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    scale = Neighbourhood.of(images).calibrated_scale()
    seconds, _ = timed(lambda: low_part(images, torch.eye(10)[images.labels], scale))
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    whole = 4 * len(images) ** 2 / 2**20
    print(
        f"filter of {len(images):,} images: {seconds:.1f} s, peak up {growth:.0f} MiB (the kernel is {whole:,.0f} MiB)"
    )


def scaling(options: argparse.Namespace) -> None:
    for name in ("mnist", "cifar10"):
        images = advbench.Registry().dataset(name).load("train", None).subset(torch.arange(options.images))
        near, sample = Neighbourhood.of(images), images.batch(range(5000))[0]
        scales = {"[0, 1]": 1, "standardised": 1 / float(sample.std()), "per pixel": sample[0].numel() ** -0.5}
        for label, scale in {**scales, "calibrated": near.calibrated_scale()}.items():
            print(f"{name}, {label} (×{scale:.3g}): self weight {near.self_weight(scale):.6f}")


if __name__ == "__main__":
    parts = {"filter": gaussian_filter, "spectrum": spectrum, "map": fourier_map, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default="zoo.py:resnet2b", help="a CIFAR-10 model, for the map")
    parser.add_argument("--n", type=int, default=256, help="test images, for the map")
    parser.add_argument("--images", type=int, default=50_000, help="training images, for the filter and the scaling")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments)
