"""Time every defense's training steps beside a plain loop, and PhaseAT's beside FBF's.

The plain loop runs as the authors' scripts do: float32, a DataLoader with per-image torchvision transforms, and the
loss read back after each step. It calls our defenses' code, so it gets their savings too: an inner attack never
computes the weights' gradients, as FBF's and PGD-AT's scripts do. The images are random bytes of CIFAR-10's shape.

    python perf/training.py                                    # a few batches, sized for a CPU
    python perf/training.py --device cuda --job preact-resnet18,128,390 --ratio-batches 195 --compile
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from advbench import Batch, Recipe
from advbench.base.hardware import describe_machine, pick_device
from advbench.data.image_set import ArrayImages
from advbench.plugins.registry import Registry
from advbench.training.passes import FastPasses
from advbench.training.trainer import Trainer, Training
from advbench_plugins.threats import Linf

SHAPE, CLASSES, THREAT = (3, 32, 32), 10, Linf(8 / 255)
JOBS = ["small-cnn,128,10", "preact-resnet18,64,1"]
REGISTRY = Registry(())


class Pictures(Dataset):
    def __init__(self, images: ArrayImages) -> None:
        self.pixels, self.labels = images.images.permute(0, 2, 3, 1).contiguous().numpy(), images.labels.tolist()
        steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[row])), self.labels[row]


class Stopwatch:
    """Call it after each step. The first step warms up, and only the first and the last wait for the device."""

    def __init__(self, steps: int, device: torch.device, clock: Callable[[], float]) -> None:
        self.steps, self.device, self.clock, self.done = steps, device, clock, 0
        self.marks: list[float] = []

    def __call__(self, _progress: float = 0) -> None:
        if self.done in (0, self.steps):
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self.marks.append(self.clock())
        self.done += 1

    @property
    def milliseconds(self) -> float:
        return 1000 * (self.marks[1] - self.marks[0]) / self.steps


def training_of(name: str, arch: str, size: int, steps: int) -> Training:
    count = size * (steps + 1)
    images = ArrayImages(
        torch.randint(256, (count, *SHAPE), dtype=torch.uint8), torch.randint(CLASSES, (count,)), CLASSES
    )
    architecture, arguments = REGISTRY.architecture(arch)
    build, recipe = partial(architecture.build, SHAPE, CLASSES, *arguments), Recipe("timed", 1, size, lr=0.01)
    return Training(name, REGISTRY.get("defenses", name)(), build, images, None, True, recipe, THREAT, 0)


def run_ours(training: Training, watch: Stopwatch, compile_it: bool) -> float:
    trainer = Trainer(training, watch.device)
    if compile_it:
        trainer.passes = FastPasses((*trainer.speedups, "compile"))
    trainer.take_steps(watch)
    return watch.milliseconds


def run_plain(training: Training, watch: Stopwatch) -> float:
    device, defense, recipe = watch.device, training.defense, training.recipe
    model = defense.wrap(training.build_network()).to(device).train()
    defense.prepare(model, training.images)
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)
    assert isinstance(training.images, ArrayImages)
    pinned = device.type == "cuda"
    loader = DataLoader(Pictures(training.images), recipe.batch_size, shuffle=True, num_workers=2, pin_memory=pinned)

    def update(compute_loss: Callable[[], Tensor], _optimizer: int | None = None) -> None:
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    for index, (images, labels) in enumerate(loader):
        progress = (index + 0.5) / len(loader)
        optimizer.param_groups[0].update(recipe.rates(progress))
        defense.step(model, Batch(images.to(device), labels.to(device), THREAT, index, progress), update)
        watch()
    return watch.milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--defense", help="A,B (default: all that train)")
    parser.add_argument("--job", action="append", metavar="ARCH,SIZE,BATCHES", help=f"default: {' and '.join(JOBS)}")
    parser.add_argument("--ratio-batches", type=int, default=2, help="in each round of PhaseAT against FBF; 0 skips it")
    parser.add_argument("--ratio-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="as a long training does; compiling is not timed")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    options = parser.parse_args()
    device = pick_device(options.device)
    watch = partial(Stopwatch, device=device, clock=time.process_time if options.cpu_time else time.perf_counter)
    trainings = [kind.name for kind in REGISTRY.all("defenses") if kind.trains()]
    print(describe_machine(device))

    for job in options.job or JOBS:
        arch, (size, steps) = job.split(",")[0], map(int, job.split(",")[1:])
        print(f"\n{arch}, {steps} batches of {size} after one to warm up\n")
        print("| Defense | Plain (ms a batch) | Ours (ms a batch) | Speed-up |\n|---|---|---|---|")
        for name in options.defense.split(",") if options.defense else trainings:
            training = training_of(name, arch, size, steps)
            plain, ours = run_plain(training, watch(steps)), run_ours(training, watch(steps), options.compile)
            print(f"| `{name}` | {plain:,.1f} | {ours:,.1f} | {plain / ours:.2f}× |", flush=True)

    if steps := options.ratio_batches:
        pair = [training_of(name, "preact-resnet18", options.ratio_size, steps) for name in ("fbf", "phaseat")]
        rounds = [[run_ours(each, watch(steps), options.compile) for each in pair] for _ in range(options.rounds)]
        ratios = sorted(phaseat / fbf for fbf, phaseat in rounds)
        print(
            f"\nPhaseAT / FBF on preact-resnet18, {steps} batches of {options.ratio_size}: "
            f"{statistics.median(ratios):.2f} (median of {len(ratios)}, from {ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
