"""PhaseAT's equations and views against their plain, slow forms in complex float64."""

import numpy as np
import pytest
import torch

from advbench import Batch, Randomness
from advbench.base.randomness import model_draws
from advbench.models.views import build_views
from advbench_plugins.defenses.phaseat.component import first_component
from advbench_plugins.defenses.phaseat.spectrum import CoefficientGap, coefficient_gap, discrepancy
from support import threat_of
from toy_training import CLASSES, SHAPE, defense, registry, toy_images, toy_network

IMAGES, LABELS = toy_images().batch(range(12))


def prepared(**options):
    method = defense("phaseat", **options)
    model = method.wrap(toy_network(SHAPE, CLASSES)).eval()
    method.prepare(model, toy_images())
    return method, model


def plain_positions(model, images):
    return torch.stack([model.scale * (row / row.norm()).dot(model.component) for row in images.flatten(1).double()])


def plain_logits(model, images, frequencies, detach=False):
    """Equation 4.4. `frequencies` is images × (heads − 1)."""
    outputs = model.network(images).double().split(CLASSES, 1)
    z = plain_positions(model, images.detach() if detach else images)
    total = outputs[0] + 0j
    for head in range(1, model.heads):
        turn = torch.exp(1j * frequencies[:, head - 1].double() * z)
        total = total + turn[:, None] * torch.complex(outputs[head], outputs[model.heads - 1 + head])
    return total.real


def plain_coefficients(outputs, positions, frequencies):
    """Equation 4.6, as frequencies × classes."""
    return np.exp(-2j * np.pi * np.outer(np.arange(frequencies), positions)) @ outputs.detach().double().numpy()


def spy_on_draws(model, monkeypatch):
    drawn, draw = [], type(model).draw
    monkeypatch.setattr(type(model), "draw", lambda *arguments: drawn.append(draw(*arguments)) or drawn[-1])
    return drawn


def gradient(function, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(function(images)[:, 0].sum(), images)[0]


def view(model, name):
    return build_views(model, registry().all("views"))[name][0]


@pytest.mark.parametrize("heads", [1, 3, 5])
def test_logits_are_equation_4_4_even_at_the_highest_frequencies(heads, monkeypatch):
    _, model = prepared(heads=heads, scale=2)
    model.discrepancy[:49_000] = 0
    drawn = spy_on_draws(model, monkeypatch)
    logits = model.sample_logits(IMAGES, 4)
    assert (drawn[0] >= 49_000).all()
    for draw, frequencies in zip(logits, drawn[0], strict=True):
        torch.testing.assert_close(draw, plain_logits(model, IMAGES, frequencies).float())


def test_frequencies_are_drawn_in_proportion_to_the_discrepancy():
    _, model = prepared(frequencies=5)
    model.discrepancy.copy_(torch.tensor([1.0, 0, 6, 3, 0]))
    shares = model.draw(1000, 10).flatten().bincount(minlength=5) / 20_000
    assert shares.tolist() == pytest.approx([0.1, 0, 0.6, 0.3, 0], abs=0.015)
    assert shares[1] == shares[4] == 0


def test_an_image_draws_the_same_frequencies_in_any_batch():
    _, model = prepared()
    randomness = Randomness.for_images(IMAGES, 0)
    with model_draws(randomness):
        together = model.sample_logits(IMAGES, 3)
    with model_draws(randomness[5:7]):
        torch.testing.assert_close(model.sample_logits(IMAGES[5:7], 3), together[:, 5:7])


@pytest.mark.parametrize(("classes", "frequencies"), [(10, 50_000), (2, 1), (3, 2), (3, 97), (100, 1001)])
def test_discrepancy_is_equations_4_5_and_4_6(classes, frequencies):
    clean, adversarial = ((torch.randn(9, classes), 2 * torch.rand(9, dtype=torch.float64) - 1) for _ in range(2))
    gap = plain_coefficients(*clean, frequencies) - plain_coefficients(*adversarial, frequencies)
    found = discrepancy(coefficient_gap(clean, adversarial, frequencies))
    np.testing.assert_allclose(found, np.linalg.norm(gap, axis=1), rtol=1e-4)


def test_the_coefficients_are_averaged_before_their_norm_is_taken():
    gap, averages = CoefficientGap(4, 300, torch.device("cpu")), np.zeros((2, 300, 4), complex)
    for _ in range(3):
        pair = [(torch.randn(6, 4), torch.rand(6, dtype=torch.float64)) for _ in range(2)]
        gap.add(*pair, decay=0.7)
        averages = 0.7 * averages + 0.3 * np.stack([plain_coefficients(*each, 300) for each in pair])
    np.testing.assert_allclose(discrepancy(gap), np.linalg.norm(averages[0] - averages[1], axis=1), rtol=1e-4)


@pytest.mark.parametrize(("index", "detach"), [(0, False), (0, True), (1, False)])
def test_a_step_is_algorithm_1_and_equation_4_7(index, detach, monkeypatch):
    method, model = prepared(detach_phase=detach, frequencies=2000)
    drawn, inputs = spy_on_draws(model, monkeypatch), []
    hook = model.network.register_forward_pre_hook(lambda _, images: inputs.append(images[0].detach()))
    loss = method.loss(model, Batch(IMAGES, LABELS, threat_of("linf", 0.04), index))
    hook.remove()
    zero, start = torch.zeros(12, 2), inputs[0].clone().requires_grad_()

    attacked = plain_logits(model, start, zero if index else drawn[0][0], detach)
    (slope,) = torch.autograd.grad(torch.nn.functional.cross_entropy(attacked, LABELS), start)
    adversarial = (IMAGES + (start + 0.05 * slope.sign() - IMAGES).clamp(-0.04, 0.04)).clamp(0, 1).detach()
    assert (start - IMAGES).abs().max().item() == pytest.approx(0.04, rel=0.01)
    torch.testing.assert_close(inputs[1], adversarial)

    before, after = (
        plain_coefficients(plain_logits(model, each, drawn[-2][0]), plain_positions(model, each), 2000)
        for each in (IMAGES, inputs[1])
    )
    np.testing.assert_allclose(model.discrepancy, 0.1 * np.linalg.norm(before - after, axis=1), rtol=1e-3)

    shifted, unshifted = (plain_logits(model, inputs[1], each).softmax(1) for each in (drawn[-1][0], zero))
    similarity = (shifted * unshifted).sum(1) / shifted.norm(dim=1) / unshifted.norm(dim=1)
    expected = (-shifted[range(12), LABELS].log() + similarity.abs()).mean()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    head = model.network.head.weight
    torch.testing.assert_close(torch.autograd.grad(loss, head), torch.autograd.grad(expected, head))


def test_the_component_is_the_first_singular_vector():
    flat = toy_images(200).batch(range(200))[0].flatten(1).double()
    expected = torch.linalg.svd(flat - flat.mean(0)).Vh[0]
    assert abs(first_component(toy_images(200)).dot(expected)) == pytest.approx(1, abs=1e-5)


def test_zero_frequency_view_is_t0():
    _, model = prepared()
    expected = plain_logits(model, IMAGES, torch.zeros(12, 2)).float()
    torch.testing.assert_close(view(model, "zero_frequency")(IMAGES), expected)


def test_mean_view_is_the_expectation_with_the_phase_held_constant():
    _, model = prepared()
    weights = {0: 0.1, 3: 0.2, 777: 0.3, 49_999: 0.4}
    model.discrepancy.zero_()[list(weights)] = 5 * torch.tensor(list(weights.values()))

    def expectation(images):
        return sum(weights[k] * plain_logits(model, images, torch.full((12, 2), k), True) for k in weights).float()

    torch.testing.assert_close(view(model, "mean")(IMAGES), expectation(IMAGES))
    torch.testing.assert_close(gradient(view(model, "mean"), IMAGES), gradient(expectation, IMAGES))


def test_detached_view_drops_only_the_gradient_through_the_phase(monkeypatch):
    _, model = prepared()
    drawn = spy_on_draws(model, monkeypatch)
    detached, whole = gradient(view(model, "detached_phase"), IMAGES), gradient(model, IMAGES)
    torch.testing.assert_close(detached, gradient(lambda x: plain_logits(model, x, drawn[0][0], True), IMAGES))
    expected = gradient(lambda x: plain_logits(model, x, drawn[1][0]), IMAGES)
    assert (whole - expected).norm() < 1e-5 * expected.norm()
    assert whole.norm() > 100 * detached.norm()


def test_uniform_view_ignores_the_discrepancy_and_leaves_it_alone():
    _, model = prepared(frequencies=4)
    model.discrepancy.copy_(torch.tensor([0.0, 0, 1, 0]))
    shares = view(model, "uniform").draw(1000, 5).flatten().bincount() / 10_000
    assert shares.tolist() == pytest.approx([0.25] * 4, abs=0.02)
    assert (model.draw(100, 1) == 2).all()


def test_the_weights_hold_nothing_that_grows_with_classes_times_frequencies():
    _, model = prepared()
    assert max(tensor.numel() for tensor in model.state_dict().values()) == 50_000


def test_a_saturated_softmax_and_a_black_image_give_a_finite_loss():
    method, model = prepared(frequencies=100)
    model.network.head.weight.data *= 1e4
    loss = method.loss(model, Batch(torch.cat([IMAGES[1:], 0 * IMAGES[:1]]), LABELS, threat_of("linf", 0.0)))
    loss.backward()
    assert loss.isfinite() and all(weight.grad.isfinite().all() for weight in model.parameters())
