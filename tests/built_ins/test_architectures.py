import pytest
import torch
import torchvision

import advbench
from advbench import InputError, Registry
from support import threat_of


def build(name, shape=(3, 32, 32), classes=10):
    architecture, arguments = Registry().architecture(name)
    return architecture.build(shape, classes, *arguments)


def count(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(
    ("name", "millions", "decimals"),
    [("wrn-28-10", 36.5, 1), ("wrn-16-8", 11.0, 1), ("wrn-40-4", 8.9, 1), ("densenet-bc-100", 0.8, 1)],
)
def test_sizes_are_those_in_the_networks_papers(name, millions, decimals):
    with torch.device("meta"):
        assert round(count(build(name)) / 1e6, decimals) == millions


def test_resnet18_on_large_images_computes_what_torchvisions_does():
    ours, theirs = build("resnet18", (3, 96, 96), 100).eval(), torchvision.models.resnet18(num_classes=100).eval()
    names = [name for name in ours.state_dict() if name not in ("mean", "std")]
    ours.load_state_dict(dict(zip(names, theirs.state_dict().values(), strict=True)), strict=False)
    images = torch.rand(2, 3, 96, 96)
    torch.testing.assert_close(ours(images), theirs(images))


@pytest.mark.parametrize("depth", [11, 16])
def test_vgg_has_torchvisions_convolutions(depth):
    with torch.device("meta"):
        ours, theirs = build(f"vgg{depth}").body, getattr(torchvision.models, f"vgg{depth}_bn")().features
    assert [w.shape for w in ours.parameters() if w.ndim == 4] == [w.shape for w in theirs.parameters() if w.ndim == 4]


@pytest.mark.parametrize("name", ["wrn-10-1", "densenet-bc-10"])
def test_only_the_dropout_variants_are_random_in_training(name):
    images = torch.rand(2, 3, 8, 8)
    plain, dropping = build(name), build(f"{name}-drop0.3")
    assert torch.equal(plain(images), plain(images))
    assert not torch.equal(dropping(images), dropping(images))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (1, 20, 36)) for name in ("mlp", "lenet5", "small-cnn", "small-resnet", "preact-resnet18")),
        *((name, (1, 28, 28)) for name in ("resnet18-w16", "vgg11-w16", "wrn-16-2-drop0.4", "googlenet")),
        *((name, (3, 32, 32)) for name in ("densenet-bc-100", "timm:test_vit", "timm:mobilenetv3_small_050")),
        ("resnet18-w16", (3, 224, 224)),
    ],
)
def test_phaseat_takes_a_step_on_every_architecture(name, shape):
    defense = Registry().configured("defenses", "phaseat", {"phaseat": {"frequencies": 64}})
    images, labels = torch.rand(3, *shape), torch.arange(3)
    model = defense.wrap(build(name, shape, 3))
    defense.prepare(model, advbench.ArrayImages(images, labels, 3))
    defense.loss(model, advbench.Batch(images, labels, threat_of("linf", 0.03))).backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())
    assert next(model.parameters()).grad.any()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wrn-33-10", "6n"),
        ("timm:resnet81", "resnet18"),
        ("timm:hf-hub:someone/resnet18", "no model named"),
        ("timm:local-dir:resnet18", "no model named"),
    ],
)
def test_impossible_names_are_explained(name, message):
    with pytest.raises(InputError, match=message):
        build(name)


def test_images_too_small_for_a_network_are_explained():
    with pytest.raises(InputError, match="1×4×4"):
        build("lenet5", (1, 4, 4))
