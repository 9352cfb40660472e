"""Three scales of experiment, and the recipes that give every defense the same short budget."""

from dataclasses import replace

from advbench import Preset, Recipe, hookimpl

NARROW_SURROGATES = {"vgg11": "vgg11-w16", "resnet18": "resnet18-w16"}
QUICK = Recipe(
    "quick",
    epochs=8,
    lr=0.2,
    schedule=((0, 0), (0.15, 1), (1, 0)),
    nesterov=True,
    weight_decay=2e-3,
    augment=False,
    description="8 epochs, no augmentation: with nfgsm, the most robust small CNN for its training time",
)


@hookimpl
def advbench_presets() -> list[Preset]:
    return [
        Preset(
            "demo",
            "fashion-mini",
            "lenet5",
            recipe="demo",
            n=256,
            default_on="cpu",
            surrogates=NARROW_SURROGATES,
            description="LeNet-5 on the bundled Fashion-MNIST subset: seconds",
        ),
        Preset(
            "small",
            "cifar10",
            "small-cnn",
            recipe="small",
            n=1000,
            lends_on="cpu",
            surrogates=NARROW_SURROGATES,
            description="A small CNN on CIFAR-10: minutes on two cores",
        ),
        Preset(
            "paper",
            "cifar10",
            "preact-resnet18",
            n=10_000,
            default_on="gpu",
            lends_on="gpu",
            arch_by_dataset={"imagenet100": "resnet18"},
            description="The PhaseAT paper's settings: needs a GPU",
        ),
    ]


@hookimpl
def advbench_recipes() -> list[Recipe]:
    return [
        Recipe("demo", epochs=10, batch_size=64, lr=0.05, description="10 epochs, cyclic rate up to 0.05"),
        Recipe("small", epochs=10, batch_size=128, lr=0.1, description="10 epochs, cyclic rate up to 0.1"),
        QUICK,
        Recipe(
            "finetune",
            epochs=5,
            batch_size=64,
            optimizer="adamw",
            lr=3e-4,
            weight_decay=0.05,
            schedule=((0, 0), (0.1, 1), (1, 0)),
            description="For --init: 5 epochs of AdamW, with a rate up to 3e-4",
        ),
        # Without BatchNorm or the like, the higher rate kills the ReLUs.
        replace(QUICK, name="quick/unnormalised", lr=0.05, batch_size=64, description="The same, at a lower rate"),
    ]
