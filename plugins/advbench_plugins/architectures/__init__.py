"""Networks."""

from advbench import Architecture, hookimpl
from advbench_plugins.architectures.resnet import preact_resnet18
from advbench_plugins.architectures.small import lenet5, small_cnn, small_resnet


@hookimpl
def advbench_architectures() -> list[Architecture]:
    return [
        Architecture("lenet5", lenet5, description="LeNet-5 with ReLU"),
        Architecture("small-cnn", small_cnn, description="Four convolutions, for CIFAR-10 on a CPU"),
        Architecture(
            "small-resnet", small_resnet, description="A residual network of 1.2 million parameters, for a CPU"
        ),
        Architecture("preact-resnet18", preact_resnet18, description="The PhaseAT paper's CIFAR-10 network"),
    ]
