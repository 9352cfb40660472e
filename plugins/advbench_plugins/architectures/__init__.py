"""Networks."""

from advbench import Architecture, hookimpl
from advbench_plugins.architectures.densenet import densenet_bc
from advbench_plugins.architectures.libraries import googlenet, timm_network
from advbench_plugins.architectures.resnet import preact_resnet18, resnet18, wide_resnet
from advbench_plugins.architectures.small import lenet5, mlp, small_cnn, small_resnet
from advbench_plugins.architectures.vgg import vgg

COUNT = r"([1-9]\d*)"
WIDTH = rf"(?:-w{COUNT})?"
DROPOUT = r"(?:-drop(0\.\d+))?"


@hookimpl
def advbench_architectures() -> list[Architecture]:
    return [
        Architecture("mlp", mlp, description="Two hidden layers of 1,000 units"),
        Architecture("lenet5", lenet5, description="LeNet-5 with ReLU"),
        Architecture("small-cnn", small_cnn, description="Four convolutions, for CIFAR-10 on a CPU"),
        Architecture(
            "small-resnet", small_resnet, description="A residual network of 1.2 million parameters, for a CPU"
        ),
        Architecture("preact-resnet18", preact_resnet18, description="The PhaseAT paper's CIFAR-10 network"),
        Architecture("resnet18", resnet18, f"resnet18{WIDTH}", "ResNet-18; resnet18-w16 is a quarter as wide"),
        Architecture("vgg11", vgg, f"vgg(11|13|16|19){WIDTH}", "VGG with BatchNorm; also vgg16, vgg11-w16 and so on"),
        Architecture(
            "wrn-34-10",
            wide_resnet,
            f"wrn-{COUNT}-{COUNT}{DROPOUT}",
            "WideResNet of any depth and width; also wrn-16-4-drop0.4 and so on",
        ),
        Architecture(
            "densenet-bc-100",
            densenet_bc,
            f"densenet-bc-{COUNT}{DROPOUT}",
            "DenseNet-BC of any depth; also densenet-bc-100-drop0.2 and so on",
        ),
        Architecture("googlenet", googlenet, description="GoogLeNet with BatchNorm"),
        Architecture("timm:resnet50", timm_network, "timm:(.+)", "Any network of timm, untrained"),
    ]
