import itertools

import pytest
import torch
from torch import nn

import advbench
from advbench.base.hardware import has_fast_bfloat16
from advbench.evaluation.evaluator import Evaluator
from advbench.models.stem import BlockedStem, suits
from masks import Around

CPU = torch.device("cpu")


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("shape", [(8, 8), (9, 14), (11, 7)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_blocked_stem_has_the_convolutions_own_gradient(channels, shape, layout):
    layers = [nn.Conv2d(channels, 5, *sizes) for sizes in itertools.product((1, 2, 3, 4, 7), (1, 2, 4), (0, 1, 3))]
    assert sum(map(suits, layers)) >= 30
    for layer in filter(suits, layers):
        images = torch.rand(2, channels, *shape).contiguous(memory_format=layout).requires_grad_()
        mixture = torch.randn_like(layer(images))
        expected, found = (torch.autograd.grad(each(images), images, mixture) for each in (layer, BlockedStem(layer)))
        torch.testing.assert_close(found, expected)


def network():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 18 * 18, 5))
    model(torch.rand(16, 3, 20, 20))
    return model.eval()


def evaluator_for(model):
    return Evaluator(model, advbench.ArrayImages(torch.rand(8, 3, 20, 20), torch.zeros(8).long(), 5), 0, CPU)


def test_the_copies_agree_with_the_model():
    model, images, labels = network(), torch.rand(4, 3, 20, 20, requires_grad=True), torch.zeros(4).long()
    evaluator = evaluator_for(model)
    assert (
        evaluator.speedups
        == ("fold-batchnorm", "channels-last", "blocked-stem", "bfloat16")[: 3 + has_fast_bfloat16(CPU)]
    )
    expected = torch.autograd.grad(advbench.cross_entropy(model(images)[None], labels).sum(), images)[0]
    for precision, tolerance in (("float32", 1e-4), ("bf16", 0.1)):
        with evaluator.running():
            logits, gradient = evaluator.target.at(precision).gradient(images, advbench.cross_entropy, labels)
        assert (logits[0] - model(images)).norm() < tolerance * model(images).norm()
        assert (gradient - expected).norm() < tolerance * expected.norm()


def test_a_speed_up_that_changes_the_model_is_left_out():
    def with_shortcut(model, images):
        raw = model[0](images)
        return model[2:](model[1](raw) + raw)

    assert "fold-batchnorm" not in evaluator_for(Around(network(), with_shortcut)).speedups


def test_a_break_that_only_the_copy_suffers_is_none():
    evaluator, images = evaluator_for(network()), torch.rand(6, 3, 20, 20)
    with evaluator.running():
        labels = evaluator.model(images).argmax(1)
        assert not evaluator.target.broken(images, labels, -evaluator.target.logits(images)).any()
