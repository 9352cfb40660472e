"""Data sets."""

from pathlib import Path

from advbench import Dataset, hookimpl, read_npz
from advbench_plugins.datasets.downloaded import downloaded

FASHION_MINI = Path(__file__).with_name("fashion_mini")
FASHION_EPS = {"linf": 0.1, "l2": 1.0}


@hookimpl
def advbench_datasets() -> list[Dataset]:
    return [
        Dataset(
            "fashion-mini",
            lambda split, _preprocessing: read_npz(FASHION_MINI / f"{split}.npz"),
            FASHION_EPS,
            description="9,000 images of Fashion-MNIST, shipped in the package",
        ),
        downloaded("fashion-mnist", "FashionMNIST", FASHION_EPS, augment=False),
        downloaded("mnist", "MNIST", {"linf": 0.3, "l2": 2.0}, augment=False),
        downloaded("cifar10", "CIFAR10", {"linf": 8 / 255, "l2": 0.5}, augment=True),
    ]
