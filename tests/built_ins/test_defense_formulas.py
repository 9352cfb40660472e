"""Each defense against its published formulas, worked out in NumPy for a linear model, with no autograd."""

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax
from torch import nn

from advbench import Batch
from advbench_plugins.defenses.nuat import nuclear_norm
from support import threat_of
from toy_training import TRAININGS, defense, registry, toy_network

EPS, COUNT, CLASSES, SHAPE = 0.031, 16, 4, (1, 4, 4)
GENERATOR = np.random.default_rng(0)
WEIGHT = 2 * GENERATOR.normal(size=(CLASSES, 16))
IMAGES = GENERATOR.uniform(-0.2, 1.2, (COUNT, 16)).clip(0, 1)
LABELS = GENERATOR.integers(CLASSES, size=COUNT)
TRUTH = np.eye(CLASSES)[LABELS]


class Linear(nn.Module):
    """Keeps every input, and the mode that it was in."""

    def __init__(self, scale=1):
        super().__init__()
        self.weight, self.inputs, self.modes = nn.Parameter(scale * torch.tensor(WEIGHT)), [], ""

    def forward(self, images):
        self.inputs.append(images.detach().flatten(1).numpy().copy())
        self.modes += "t" if self.training else "e"
        return images.flatten(1) @ self.weight.T


def batch(norm="linf", index=0, progress=0.5):
    return Batch(torch.tensor(IMAGES).view(COUNT, *SHAPE), torch.tensor(LABELS), threat_of(norm, EPS), index, progress)


def p(x, weight=WEIGHT):
    return softmax(x @ weight.T, axis=1)


def ce(x, weight):
    return -np.log((p(x, weight) * TRUTH).sum(1)).mean()


def kl(x, weight):
    return rel_entr(p(IMAGES, weight), p(x, weight)).sum(1)


def trades_loss(x, weight):
    return ce(IMAGES, weight) + 6 * kl(x, weight).mean()


def mart_loss(x, weight):
    margin = -np.log(1.0001 - (p(x, weight) * (1 - TRUTH)).max(1))
    return ce(x, weight) + margin.mean() + 5 * ((1 - (p(IMAGES, weight) * TRUTH).sum(1)) * kl(x, weight)).mean()


def gat_loss(factor):
    return lambda x, weight: ce(IMAGES, weight) + factor * ((p(x, weight) - p(IMAGES, weight)) ** 2).sum() / COUNT


def nuat_loss(factor):
    return lambda x, weight: ce(IMAGES, weight) + factor * np.linalg.norm((x - IMAGES) @ weight.T, "nuc") / COUNT


def ce_slope(x):
    """The slopes are gradients with respect to the logits."""
    return p(x) - TRUTH


def kl_slope(x):
    return p(x) - p(IMAGES)


def gat_slope(factor):
    return lambda x: ce_slope(x) + 2 * factor * p(x) * (kl_slope(x) - (p(x) * kl_slope(x)).sum(1, keepdims=True))


def nuat_slope(factor):
    def slope(x):
        left, _, right = np.linalg.svd((x - IMAGES) @ WEIGHT.T, full_matrices=False)
        return ce_slope(x) + factor * left @ right

    return slope


def walk(x, slope, steps, size, norm, project=True):
    for _ in range(steps):
        gradient = slope(x) @ WEIGHT
        x = x + size * (np.sign(gradient) if norm == "linf" else gradient / np.linalg.norm(gradient, axis=1)[:, None])
        if project and norm == "linf":
            x = x.clip(IMAGES - EPS, IMAGES + EPS)
        elif project:
            x = IMAGES + (x - IMAGES) * np.minimum(1, EPS / np.linalg.norm(x - IMAGES, axis=1))[:, None]
        x = x.clip(0, 1)
    return x


def numerical_gradient(loss, weight):
    nudges = 1e-6 * np.eye(weight.size).reshape(-1, *weight.shape)
    return np.array([loss(weight + nudge) - loss(weight - nudge) for nudge in nudges]).reshape(weight.shape) / 2e-6


TRADES_STEP = 0.226 * EPS
FORMULAS = {
    # The defense, its batch, the mode of each pass, the pass that has the start, and then the attack and the loss.
    "fbf": ("fbf", {}, "tt", 0, ce_slope, 1, 1.25 * EPS, ce),
    "nfgsm": ("nfgsm", {}, "tt", 0, ce_slope, 1, EPS, ce),
    "pgd_at": ("pgd_at", {}, "t" * 11, 0, ce_slope, 10, EPS / 4, ce),
    "trades": ("trades", {}, "e" * 11 + "tt", 1, kl_slope, 10, TRADES_STEP, trades_loss),
    "mart": ("mart", {}, "e" * 10 + "tt", 0, ce_slope, 10, TRADES_STEP, mart_loss),
    "gat, even": ("gat", {"index": 2}, "tet", 1, ce_slope, 1, EPS, gat_loss(10)),
    "gat, odd": ("gat", {"index": 1, "progress": 0.855}, "tet", 1, gat_slope(10), 1, EPS, gat_loss(10)),
    "gat, late": ("gat", {"index": 1, "progress": 0.865}, "tet", 1, gat_slope(40), 1, EPS, gat_loss(40)),
    "nuat, even": ("nuat", {"progress": 0.305}, "tet", 1, ce_slope, 1, EPS, nuat_loss(1.5)),
    "nuat, odd": ("nuat", {"index": 1, "progress": 0.305}, "tet", 1, nuat_slope(1.5), 1, EPS, nuat_loss(1.5)),
    "nuat, late": ("nuat", {"index": 3, "progress": 0.97}, "tet", 1, nuat_slope(4.5), 1, EPS, nuat_loss(4.5)),
}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("case", FORMULAS)
def test_attack_loss_and_gradient_follow_the_formula(case, norm):
    name, when, modes, start, slope, steps, size, formula = FORMULAS[case]
    model = Linear()
    loss = defense(name).loss(model, batch(norm, **when))
    loss.backward()
    adversarial = walk(model.inputs[start], slope, steps, size, norm, project=name != "nfgsm")
    assert model.modes == modes
    np.testing.assert_allclose(model.inputs[-1], adversarial, atol=1e-9)
    assert loss.item() == pytest.approx(formula(adversarial, WEIGHT))
    expected = numerical_gradient(lambda weight: formula(adversarial, weight), WEIGHT)
    np.testing.assert_allclose(model.weight.grad, expected, atol=1e-6)


def test_normal_training_is_cross_entropy():
    assert defense("normal").loss(Linear(), batch()).item() == pytest.approx(ce(IMAGES, WEIGHT))


@pytest.mark.parametrize(
    ("name", "start", "deviation", "bound"),
    [
        ("fbf", 0, EPS / 3**0.5, EPS),
        ("pgd_at", 0, EPS / 3**0.5, EPS),
        ("nfgsm", 0, 2 * EPS / 3**0.5, 2 * EPS),
        ("trades", 1, 0.001, 0.006),
        ("mart", 0, 0.001, 0.006),
        ("gat", 1, EPS / 2, EPS / 2),
        ("nuat", 1, EPS / 2, EPS / 2),
    ],
)
def test_attack_starts_from_the_published_noise(name, start, deviation, bound):
    model, grey = Linear(), torch.full((500, *SHAPE), 0.5, dtype=torch.float64)
    defense(name).loss(model, Batch(grey, torch.zeros(500, dtype=torch.long), threat_of("linf", EPS)))
    noise = model.inputs[start] - 0.5
    assert noise.std() == pytest.approx(deviation, rel=0.03)
    assert abs(noise.mean()) < 0.05 * deviation
    assert abs(noise).max() <= bound + 1e-12


@pytest.mark.parametrize(
    ("name", "progress", "start", "slope", "formula", "gamma"),
    [
        ("awp", 0.0, 0, ce_slope, ce, 0.01),
        ("trades_awp", 9.5 / 200, 1, kl_slope, trades_loss, 0.005),
        ("trades_awp", 8.5 / 200, 1, kl_slope, trades_loss, 0),
    ],
)
def test_awp_steps_with_the_gradient_at_perturbed_weights(name, progress, start, slope, formula, gamma):
    model = Linear()

    def update(compute_loss):
        compute_loss().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    defense(name).step(model, batch(progress=progress), update)
    adversarial = walk(model.inputs[start], slope, 10, EPS / 4, "linf")
    uphill = numerical_gradient(lambda weight: formula(adversarial, weight), WEIGHT)
    moved = WEIGHT + gamma * np.linalg.norm(WEIGHT) * uphill / np.linalg.norm(uphill)
    expected = WEIGHT - 0.1 * numerical_gradient(lambda weight: formula(adversarial, weight), moved)
    np.testing.assert_allclose(model.weight.detach(), expected, atol=1e-7)


def test_awp_moves_only_matrices_and_its_trial_pass_leaves_batchnorm_alone():
    model, seen = toy_network((3, 8, 8), 3), {}
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    sample = Batch(torch.rand(8, 3, 8, 8), torch.arange(8) % 3, threat_of("linf", EPS), progress=0.5)
    defense("trades_awp").step(
        model, sample, lambda _: seen.update({k: v.clone() for k, v in model.state_dict().items()})
    )
    moved = {name for name in before if not torch.equal(before[name], seen[name])}
    assert moved == {"body.0.weight", "head.weight"}
    for name in moved:
        assert float((seen[name] - before[name]).norm() / before[name].norm()) == pytest.approx(0.005, rel=1e-3)


@pytest.mark.parametrize("name", [name for name in TRAININGS if name != "phaseat"])
def test_a_saturated_softmax_gives_a_finite_loss_and_gradient(name):
    model, losses = Linear(1e4).float(), []
    sample = Batch(batch().images.float(), batch().labels, threat_of("linf", EPS), 1, 0.5)
    defense(name).step(model, sample, lambda compute_loss: losses.append(compute_loss()) or losses[0].backward())
    assert losses[0].isfinite() and model.weight.grad.isfinite().all() and model.weight.isfinite().all()


@pytest.mark.parametrize(
    ("rows", "columns", "rank"), [(64, 10, 10), (64, 1000, 64), (64, 64, 64), (64, 10, 3), (4, 4, 0)]
)
def test_nuclear_norm_is_the_sum_of_singular_values(rows, columns, rank):
    matrix = torch.randn(rows, rank) * torch.logspace(0, -3, rank) @ torch.randn(rank, columns)
    assert nuclear_norm(matrix).item() == pytest.approx(np.linalg.norm(matrix.double(), "nuc"), rel=1e-4)


def recipe_of(name, recipe):
    return next(each for each in registry().get("defenses", name).recipes if each.name == recipe)


@pytest.mark.parametrize(
    ("name", "recipe", "epochs", "batch_size", "decay", "rates"),
    [
        # `rates` gives the learning rate after so many epochs.
        ("fbf", "authors", 15, 128, 5e-4, {0: 0, 3.75: 0.1, 7.5: 0.2, 15: 0}),
        ("fbf", "paper", 30, 256, 5e-4, {15: 0.1}),
        ("nfgsm", "authors", 30, 128, 5e-4, {15: 0.2, 30: 0}),
        ("phaseat", "paper", 30, 256, 5e-4, {15: 0.1}),
        ("phaseat", "paper/imagenet100", 50, 128, 5e-4, {25: 0.1}),
        ("pgd_at", "authors", 200, 128, 5e-4, {99.9: 0.1, 100.1: 0.01, 149.9: 0.01, 150.1: 0.001}),
        ("pgd_at", "paper", 30, 256, 5e-4, {1: 0.1}),
        ("awp", "paper", 200, 128, 5e-4, {99.9: 0.1, 100.1: 0.01, 150.1: 0.001}),
        ("trades", "authors", 76, 128, 2e-4, {73.9: 0.1, 74.1: 0.01, 76: 0.01}),
        ("trades", "paper", 100, 128, 2e-4, {73.9: 0.1, 74.1: 0.01, 89.1: 0.001, 99.1: 1e-4}),
        ("trades_awp", "authors", 200, 128, 5e-4, {98.9: 0.1, 99.1: 0.01, 149.1: 0.001}),
        ("mart", "authors", 120, 128, 3.5e-3, {73.9: 0.01, 74.1: 0.001, 89.1: 1e-4, 99.1: 1e-5}),
        ("gat", "paper", 100, 64, 5e-4, {70.9: 0.1, 71.1: 0.01, 85.9: 0.01, 86.1: 0.001}),
        ("nuat", "paper", 100, 64, 5e-4, {20: 0.05, 40: 0.1, 80: 0.02, 85.9: 0.02, 86.1: 0.002, 91.1: 2e-4}),
        ("nuat", "nuat-wa", 100, 64, 5e-4, {25: 0.1, 62.5: 0.05, 100: 0}),
    ],
)
def test_recipes_have_the_published_values(name, recipe, epochs, batch_size, decay, rates):
    found = recipe_of(name, recipe)
    assert (found.epochs, found.batch_size, found.weight_decay) == (epochs, batch_size, decay)
    assert {at: found.rates(at / epochs)["lr"] for at in rates} == pytest.approx(rates)


def test_cyclic_recipe_matches_torch():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.2, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 0, 0.2, step_size_up=10)
    for step in range(20):
        expected = {name: optimizer.param_groups[0][name] for name in ("lr", "momentum")}
        assert recipe_of("fbf", "authors").rates(step / 20) == pytest.approx(expected)
        optimizer.step()
        scheduler.step()
