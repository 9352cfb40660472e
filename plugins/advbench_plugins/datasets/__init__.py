"""Data sets."""

import os
from dataclasses import replace
from pathlib import Path

from advbench import Dataset, hookimpl, read_npz
from advbench_plugins.datasets.arrays import open_npz, open_npz_folder
from advbench_plugins.datasets.downloaded import downloaded
from advbench_plugins.datasets.folders import imagenet, open_folder, open_list

FASHION_MINI = Path(__file__).with_name("fashion_mini")
FASHION_EPS = {"linf": 0.1, "l2": 1.0, "l1": 10, "l0": 8, "patch": 4}
CIFAR_EPS = {"linf": 8 / 255, "l2": 0.5, "l1": 12, "l0": 20, "patch": 5}
DIGITS = tuple("0123456789")
FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


@hookimpl
def advbench_datasets() -> list[Dataset]:
    named = [
        Dataset(
            "fashion-mini",
            lambda split, _preprocessing: read_npz(FASHION_MINI / f"{split}.npz"),
            FASHION_EPS,
            description="9,000 images of Fashion-MNIST, shipped in the package",
            class_names=FASHION,
        ),
        downloaded("fashion-mnist", "FashionMNIST", FASHION_EPS, FASHION, augment=False),
        downloaded("mnist", "MNIST", {"linf": 0.3, "l2": 2.0, "l1": 10, "l0": 12, "patch": 5}, DIGITS, augment=False),
        downloaded("svhn", "SVHN", CIFAR_EPS, DIGITS, augment=False),
        downloaded("cifar10", "CIFAR10", CIFAR_EPS, CIFAR10, augment=True),
        downloaded("cifar100", "CIFAR100", CIFAR_EPS, (), augment=True),
        imagenet("imagenet", "Your copy of ImageNet, in $ADVBENCH_DATA/imagenet"),
        imagenet("imagenet100", "100 of its classes: folders, or a classes.txt, in $ADVBENCH_DATA/imagenet100"),
    ]
    return [replace(dataset, public=True) for dataset in named]


# Last, so that a plugin for one particular kind of folder is asked first.
@hookimpl(trylast=True)
def advbench_open_dataset(path: Path) -> Dataset | None:
    path = Path(os.path.normpath(path.absolute()))
    if path.is_dir():
        return open_npz_folder(path) or open_folder(path)
    opener = {".npz": open_npz, ".txt": open_list}.get(path.suffix.lower())
    return opener(path) if opener else None
