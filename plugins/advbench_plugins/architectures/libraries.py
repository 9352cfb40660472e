"""Untrained networks from torchvision and timm, with their classifiers taken off."""

from difflib import get_close_matches
from typing import Any

from torch import nn

from advbench import InputError, Network
from advbench_plugins.architectures.parts import convolution, feature_count, is_large


def googlenet(shape: tuple[int, ...], classes: int) -> Network:
    from torchvision.models import GoogLeNet

    body = GoogLeNet(aux_logits=False, init_weights=False)
    size, stride = (7, 2) if is_large(shape) else (3, 1)
    body.conv1, body.fc = nn.Sequential(*convolution(shape[0], 64, size, stride), nn.ReLU(inplace=True)), nn.Identity()
    if not is_large(shape):
        body.maxpool1 = body.maxpool2 = nn.Identity()
    return Network(body, shape, feature_count(body, shape), classes)


def unknown_to_timm(name: str) -> InputError:
    import timm

    nearest = get_close_matches(name.partition(".")[0], timm.list_models(), n=3)
    hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "timm.list_models() gives the names."
    return InputError(f"timm has no model named {name!r}. {hint}")


def timm_network(shape: tuple[int, ...], classes: int, name: str = "resnet50") -> Network:
    import timm

    if not timm.is_model(name):
        raise unknown_to_timm(name)
    try:
        record = timm.get_pretrained_cfg(name)
        size: dict[str, Any] = {"img_size": shape[1:]} if record and record.fixed_input_size else {}
        body = timm.create_model(name, num_classes=0, in_chans=shape[0], **size)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"timm cannot build {name} for images of shape {shape}: {error}") from error
    return Network(body, shape, feature_count(body, shape), classes)
