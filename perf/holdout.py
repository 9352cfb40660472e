"""A plugin for choosing recipes: CIFAR-10 tested on its last 5,000 training images."""

from dataclasses import replace

import torch

import advbench
from advbench_plugins import datasets

HELD_OUT = 5000


@advbench.hookimpl
def advbench_datasets() -> list[advbench.Dataset]:
    [cifar10] = [dataset for dataset in datasets.advbench_datasets() if dataset.name == "cifar10"]

    def load(split: str, preprocessing: advbench.Preprocessing | None) -> advbench.ImageSet:
        whole = cifar10.load("train", preprocessing)
        rows = torch.arange(len(whole))
        return whole.subset(rows[-HELD_OUT:] if split == "test" else rows[:-HELD_OUT])

    return [replace(cifar10, name="cifar10-validation", load=load)]
