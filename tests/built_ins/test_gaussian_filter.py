"""The filtering method against its definition, and on targets whose split is known."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

import advbench
from advbench_plugins.analyses import gaussian_filter
from advbench_plugins.analyses.gaussian_filter import Neighbourhood, low_part, split_errors
from support import SHARED, needs_shared


def image_set(pixels):
    return advbench.ArrayImages(pixels, torch.zeros(len(pixels), dtype=torch.long), 1)


def double_sum(pixels, values, scale, delta):
    rows = []
    for image in pixels.double():
        weights = [math.exp(-float((scale * (image - other)).square().sum()) / (2 * delta)) for other in pixels]
        rows.append(sum(weight * value for weight, value in zip(weights, values.double(), strict=True)) / sum(weights))
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("count", "block", "scale", "delta"), [(23, 7, 1, 3), (16, 8, 3, 3), (9, 1, 1, 0.4), (30, 99, 2, 1)]
)
def test_the_filter_is_the_plain_double_sum(monkeypatch, count, block, scale, delta):
    monkeypatch.setattr(gaussian_filter, "BLOCK_IMAGES", block)
    pixels, targets, outputs = torch.rand(count, 2, 3, 4), torch.randn(count, 3), torch.randn(count, 3)
    low, output_low = (double_sum(pixels, values, scale, delta) for values in (targets, outputs))
    assert torch.allclose(low_part(image_set(pixels), targets, scale, delta), low, atol=1e-5)

    high, output_high = targets - low, outputs - output_low
    expected = (low - output_low).norm() / low.norm(), (high - output_high).norm() / high.norm()
    assert split_errors(image_set(pixels), targets, [outputs], scale, delta)[0] == pytest.approx(
        [*map(float, expected)], rel=1e-4
    )


def test_waves_around_a_circle_split_as_a_gaussian_predicts():
    """With images on a circle, the filter multiplies the k-th harmonic by exp(−k²σ²/2), for a width σ in radians."""
    angles, width = torch.arange(720) * 2 * math.pi / 720, 0.1
    images = image_set(0.5 + 0.5 * torch.stack([angles.cos(), angles.sin()], 1).view(-1, 1, 1, 2))
    scale = math.sqrt(3) / (0.5 * width)
    slow, middle, fast = ((k * angles).cos()[:, None] for k in (1, 10, 90))
    for k, wave in [(1, slow), (10, middle), (90, fast)]:
        assert (low_part(images, wave, scale) - math.exp(-((k * width) ** 2) / 2) * wave).abs().max() < 5e-3

    errors = split_errors(images, slow + fast, [slow, fast, slow + fast, 0 * slow], scale)
    assert errors == [pytest.approx(pair, abs=0.01) for pair in [(0, 1), (1, 0), (0, 0), (1, 1)]]


def test_no_tensor_grows_with_the_square_of_the_images(monkeypatch):
    class Largest(TorchFunctionMode):
        entries = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(gaussian_filter, "BLOCK_IMAGES", 200)
    for count in (1000, 4000):
        images, values = image_set(torch.rand(count, 1, 4, 4)), torch.rand(count, 3)
        with Largest() as largest:
            low_part(images, values, 5)
        assert largest.entries == 200 * 200


def test_degenerate_splits_are_refused():
    images = image_set(torch.rand(100, 3, 16, 16))
    near = Neighbourhood.of(images)
    with pytest.raises(advbench.InputError, match="the identity"):
        near.check(1, 3)
    with pytest.raises(advbench.InputError, match="plain mean"):
        near.check(0.01, 3)
    scale = near.calibrated_scale()
    near.check(scale, 3)
    assert low_part(images, torch.eye(100), scale).diagonal().median() == pytest.approx(0.1, abs=0.003)
    with pytest.raises(advbench.InputError, match="no high part"):
        split_errors(images, torch.ones(100, 1), [torch.rand(100, 1)], scale)


@needs_shared
def test_the_papers_delta_on_cifar_pixels_is_the_identity():
    near = Neighbourhood.of(advbench.read_npz(SHARED / "data" / "cifar10" / "test.npz").subset(torch.arange(1000)))
    assert near.self_weight(1) > 0.999
    assert near.self_weight(near.calibrated_scale()) == pytest.approx(0.1, abs=0.003)
