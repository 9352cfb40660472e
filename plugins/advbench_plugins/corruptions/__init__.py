"""Common corruptions (Hendrycks and Dietterich, 2019): published ones where there are any, else generated."""

from advbench import Corruptions, ImageSet
from advbench_plugins.corruptions import generated, published


def corrupt(dataset: str, images: ImageSet) -> Corruptions:
    if dataset in published.CIFAR:
        return published.cifar(dataset, images)
    return published.imagenet(images) if dataset == "imagenet" else generated.generate(images)
