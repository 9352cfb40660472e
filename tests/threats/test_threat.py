import pytest
import torch
from scipy import stats

import advbench
from advbench import InputError, Randomness
from support import threat_of

CASES = [(norm, seed) for norm in ("linf", "l2") for seed in range(12)]


def random_case(norm, seed):
    torch.manual_seed(seed)
    shape = [int(torch.randint(1, most, ())) for most in (6, 4, 40, 40)]
    # Many pixels sit on the edges of [0, 1], as they do in real images.
    images = (torch.rand(shape) * 1.4 - 0.2).clamp(0, 1)
    return threat_of(norm, float(torch.rand(())) ** 3 * (0.9 if norm == "linf" else 5) + 1e-4), images


@pytest.mark.parametrize(("norm", "seed"), CASES)
def test_samples_and_projections_are_admissible_and_projection_is_idempotent(norm, seed):
    threat, images = random_case(norm, seed)
    sample = threat.sample(images, Randomness.for_images(images, seed))
    projected = threat.project(images + 3 * torch.randn_like(images), images)
    order = float("inf") if norm == "linf" else 2
    for points in (sample, projected):
        assert threat.contains(points, images).all()
        assert (points.double() - images).flatten(1).norm(order, dim=1).max() <= threat.eps + 1e-5
        torch.testing.assert_close(threat.project(points, images), points, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("norm", "seed"), CASES)
def test_a_step_attains_the_dual_norm_however_small_the_gradient(norm, seed):
    threat, images = random_case(norm, seed)
    gradient = torch.randn_like(images)
    dual = gradient.flatten(1).norm(1 if norm == "linf" else 2, dim=1)
    for scale in (1e-30, 1, 1e30):
        torch.testing.assert_close((threat.direction(scale * gradient) * gradient).sum((1, 2, 3)), dual)


@pytest.mark.parametrize(("norm", "seed"), CASES)
def test_the_linear_gain_bounds_every_admissible_point(norm, seed):
    threat, images = random_case(norm, seed)
    gradient = torch.randn_like(images)
    best = threat.project(images + threat.eps * threat.direction(gradient), images)
    gain, attained = threat.around(images).linear_gain()(gradient), (gradient * (best - images)).sum((1, 2, 3))
    assert (gain >= attained - 1e-3).all()
    assert norm == "l2" or torch.allclose(gain, attained, atol=1e-3)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("pixel", [0.5 + 0.10001, float("nan"), float("inf")])
def test_one_bad_pixel_is_outside(norm, pixel):
    images = torch.full((2, 1, 2, 2), 0.5)
    points = images.clone()
    points[1, 0, 0, 0] = pixel
    assert threat_of(norm, 0.1).contains(points, images).tolist() == [True, False]


@pytest.mark.parametrize(
    ("norm", "eps", "message"),
    [
        ("linf", 8, "8/255"),
        ("linf", "-1/255", "negative"),
        ("l2", "1/0", "fraction"),
        ("l3", 1, "l2"),
        ("l2", "nan", "eps"),
    ],
)
def test_a_bad_threat_is_named(norm, eps, message):
    with pytest.raises(InputError, match=message):
        advbench.Registry().threat(norm, eps)


def test_keyed_draws_follow_their_distributions_and_are_independent():
    draws = Randomness.for_images(torch.rand(50, 1, 4, 4), 0)
    uniform = draws.uniform(2000)
    assert stats.kstest(uniform.flatten(), "uniform").pvalue > 0.001
    assert stats.kstest(draws.fork("n").normal(2000).flatten(), "norm").pvalue > 0.001
    others = [draws.fork(1).uniform(2000), draws.vary(torch.zeros(50)).uniform(2000), uniform.roll(1, 1)]
    correlations = torch.corrcoef(torch.cat([uniform, *others])) - torch.eye(200)
    assert correlations.abs().max() < 5.5 / 2000**0.5


def test_an_image_draws_the_same_numbers_in_any_company():
    images = torch.rand(9, 3, 5, 5)
    rows = torch.tensor([7, 2])
    together, apart = Randomness.for_images(images, 3), Randomness.for_images(images[rows], 3)
    assert torch.equal(together.uniform(6)[rows], apart.uniform(6))
    assert not torch.equal(apart.uniform(6), Randomness.for_images(images[rows], 4).uniform(6))
