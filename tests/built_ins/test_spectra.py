"""Spectra against a dense SVD of the explicit matrix, which comes from torch's own convolution."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import advbench
from advbench_plugins.analyses.convolution import Convolution
from advbench_plugins.analyses.linear_layers import find_layers


def matrix_of(function, shape):
    """Column j is the response to pixel j, less the bias."""
    basis = torch.eye(torch.Size(shape).numel(), dtype=torch.float64).view(-1, *shape)
    with torch.no_grad():
        return (function(basis) - function(basis[:1] * 0)).flatten(1).T


def convolution(choose, inputs, outputs, stride=(1, 1), groups=1):
    kernel, gap = (choose.choice([1, 3]), choose.choice([1, 3, 5])), choose.choice([1, 2])
    padding = (gap * (kernel[0] // 2), kernel[1] // 2)
    return nn.Conv2d(inputs, outputs, kernel, stride, padding, (gap, 1), groups, padding_mode="circular").double()


def normalisation(channels):
    layer = nn.BatchNorm2d(channels).double().eval()
    with torch.no_grad():
        for tensor in (layer.weight, layer.bias, layer.running_mean):
            tensor.normal_()
        layer.running_var.uniform_(0.2, 3)
    return layer


def problem(kind, seed):
    """A function of images, the same map as a Convolution, and the shape of its input."""
    choose = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    first, second, third = (choose.randint(1, 4) for _ in range(3))
    strides = [(choose.randint(1, 3), choose.randint(1, 2)), (choose.randint(1, 2), 1)]
    size = [choose.randint(3, 7), choose.randint(3, 7)]
    if kind in ("stride", "strided stack", "strided skip"):
        size = [choose.randint(2, 3) * a * b for a, b in zip(*strides, strict=True)]
    layers = {
        "single": lambda: [convolution(choose, first, second)],
        "grouped": lambda: [convolution(choose, first, first * second, groups=first)],
        "even kernel": lambda: [nn.Conv2d(first, second, (2, 4), padding="same", padding_mode="circular").double()],
        "stride": lambda: [convolution(choose, first, second, strides[0])],
        "normalised": lambda: [convolution(choose, first, second), normalisation(second)],
        "stack": lambda: [convolution(choose, first, second), convolution(choose, second, third)],
        "skip": lambda: [convolution(choose, first, second), normalisation(second), convolution(choose, second, first)],
        "strided stack": lambda: [
            convolution(choose, first, second, strides[0]),
            convolution(choose, second, third, strides[1]),
        ],
        "strided skip": lambda: [convolution(choose, first, second, strides[0]), convolution(choose, second, third)],
    }
    branch = nn.Sequential(*layers[kind]())
    if kind == "skip":
        return lambda x: branch(x) + x, Convolution.of(branch) + Convolution.identity(first), (first, *size)
    if kind == "strided skip":
        shortcut = nn.Conv2d(first, third, 1, strides[0]).double()
        return lambda x: branch(x) + shortcut(x), Convolution.of(branch) + Convolution.of(shortcut), (first, *size)
    return branch, Convolution.of(branch), (first, *size)


KINDS = ["single", "grouped", "even kernel", "stride", "normalised", "stack", "skip", "strided stack", "strided skip"]


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_vectors_are_an_svd_of_the_explicit_matrix(kind):
    for seed in range(8):
        function, operator, shape = problem(kind, seed)
        matrix, spectrum = matrix_of(function, shape), operator.svd(shape[1:])
        values = spectrum.values.flatten()
        assert torch.allclose(values.sort(descending=True).values, torch.linalg.svdvals(matrix), rtol=0, atol=1e-9)
        assert torch.allclose(operator.svd(shape[1:], vectors=False).values, spectrum.values, rtol=0, atol=1e-9)

        places = torch.cartesian_prod(*map(torch.arange, spectrum.values.shape)).tolist()
        left, right = (
            torch.stack(side).flatten(1).T for side in zip(*(spectrum.vectors(*at) for at in places), strict=True)
        )
        assert ((left * values) @ right.mH - matrix).abs().max() < 1e-9
        for side in (left, right):
            assert (side.mH @ side - torch.eye(len(values))).abs().max() < 1e-9


def test_a_value_sits_at_its_own_frequency():
    spectrum = Convolution.from_kernel(torch.tensor([[[[1.0, -1.0]]]])).svd((3, 8))
    expected = 2 * (torch.pi * torch.arange(8, dtype=torch.float64) / 8).sin()
    assert torch.allclose(spectrum.values[..., 0], expected.expand(3, 8))
    for row, column in [(1, 2), (2, 7)]:
        assert torch.fft.fft2(spectrum.vectors(row, column)[1]).abs().argmax() == 8 * row + column


def test_maps_that_have_no_spectrum_are_refused():
    layer = Convolution.of(nn.Conv2d(2, 3, 3, 2))
    for wrong, message in [
        (lambda: layer.svd((7, 8)), "must divide"),
        (lambda: layer.then(layer), "3 channels cannot feed 2"),
        (lambda: layer + Convolution.identity(2), "same channels and stride"),
        (lambda: Convolution.of(nn.ReLU()), "ReLU has no spectrum"),
    ]:
        with pytest.raises(advbench.InputError, match=message):
            wrong()


class Awkward(nn.Module):
    """A normalised layer, a functional one whose weight is computed, one used twice, and a linear head."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1, padding_mode="circular").double(), normalisation(3))
        self.kernel = nn.Parameter(torch.randn(3, 1, 3, 3, dtype=torch.float64))
        self.twice, self.head = nn.Conv2d(3, 3, 1).double(), nn.Linear(36, 4).double()

    def middle(self, x):
        return functional.conv2d(functional.pad(x, (1, 1, 1, 1), "circular"), 2 * self.kernel, groups=3)

    def forward(self, x):
        x = functional.conv2d(self.first(x).relu(), 2 * self.kernel, padding=1, groups=3)
        return self.head(self.twice(self.twice(x)).flatten(1))


def test_the_report_has_each_layer_of_a_model():
    model = Awkward().eval()
    table = advbench.analyze_model("spectrum", model, torch.rand(4, 2, 6, 8), torch.arange(4)).table
    layers = table.groupby("layer", sort=False)
    assert list(layers.groups) == ["first.0", "conv2d 2", "twice", "twice (call 2)", "head"]
    truths = [(model.first, (2, 6, 8)), (model.middle, (3, 3, 4)), *[(model.twice, (3, 3, 4))] * 2, (model.head, (36,))]
    for (_, rows), truth in zip(layers, truths, strict=True):
        values = torch.linalg.svdvals(matrix_of(*truth))
        assert (rows["largest"].max(), rows["smallest"].min()) == pytest.approx(values[[0, -1]].tolist(), abs=1e-6)


def test_an_exported_model_has_the_same_layers():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), normalisation(2).float(), nn.Flatten(), nn.Linear(32, 3)).eval()
    images = torch.rand(2, 1, 7, 7)
    exported = find_layers(torch.export.export(model, (images,)).module(), images)
    assert [(layer.name, layer.normalised) for layer in exported] == [("0", True), ("3", False)]
    for layer, same in zip(find_layers(model, images), exported, strict=True):
        assert torch.allclose(layer.singular_values(), same.singular_values())


@pytest.mark.parametrize(
    "after", [[nn.BatchNorm2d(2, track_running_stats=False)], [nn.ReLU(inplace=True), nn.BatchNorm2d(2)]]
)
def test_normalisation_that_is_not_linear_in_the_layers_input_is_not_folded_in(after):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), *after).eval()
    (layer,) = find_layers(model, torch.rand(2, 1, 5, 5))
    assert not layer.normalised
    assert torch.equal(layer.weight.float(), model[0].weight)
