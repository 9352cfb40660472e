"""The normal-training recipes of Tsuzuku and Sato's appendix D."""

from advbench import Recipe, step_schedule


def _recipe(name: str, networks: str, epochs: int, lr: float, drops: list[int], *, imagenet: bool = False) -> Recipe:
    return Recipe(
        name,
        epochs=epochs,
        batch_size=256 if imagenet else 128,
        lr=lr,
        schedule=step_schedule([drop / epochs for drop in drops]),
        nesterov=not imagenet,
        weight_decay=1e-4 if imagenet else 5e-4,
        description=f"Tsuzuku and Sato's {networks}: {epochs} epochs from {lr}, ÷10 after {', '.join(map(str, drops))}",
    )


RECIPES = [
    _recipe("fourier-lenet", "MLP and LeNet", 50, 0.1, [10, 20, 30, 40]),
    _recipe("fourier-wrn", "WideResNet", 200, 0.1, [60, 120, 160]),
    *(
        _recipe(f"fourier-wrn/{dataset}", "WideResNet", 160, 0.01, [80, 120])
        for dataset in ("mnist", "fashion-mnist", "svhn")
    ),
    _recipe("fourier-imagenet", "ResNet-50, GoogLeNet and VGG-16", 90, 0.1, [30, 60, 80], imagenet=True),
    _recipe("fourier-imagenet-densenet", "DenseNet-121", 90, 0.1, [30, 60], imagenet=True),
]
