"""Attacks against closed forms and against the reference library."""

import sys
from functools import partial

import pytest
import torch
from pyautoattack import AutoAttack
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.fab_projections import projection_l2, projection_linf
from pyautoattack.square import SquareAttack
from torch import nn

import advbench
from advbench import LossAndGradient, ascend
from advbench_plugins.attacks.apgd import apgd_rule, checkpoints, dlr
from advbench_plugins.attacks.fab import move_to_plane
from advbench_plugins.threats.l2 import _bump
from masks import MASKS
from support import linear_problem, needs_shared, public_images, public_model, threat_of, truly_robust

THREATS = [("linf", 0.01), ("l2", 0.1)]


@pytest.mark.parametrize(("norm", "eps"), THREATS)
@pytest.mark.parametrize("attack", ["fast", "aa_eot", "autoattack"])
def test_a_full_search_is_exact_on_a_linear_model(attack, norm, eps):
    model, images, labels = linear_problem(count=32)
    truth, tracer = truly_robust(model, images, labels, eps, norm), sys.gettrace()
    assert 0 < truth.sum() < 32
    assert torch.equal(advbench.evaluate(model, images, labels, eps, norm, attacks=[attack]).scores.bool(), truth)
    assert sys.gettrace() is tracer


@pytest.mark.parametrize(("norm", "eps"), THREATS)
@pytest.mark.parametrize("attack", ["pgd_eot", "transfer_vgg11"])
@pytest.mark.parametrize("mask", ["times-1000", "softmax"])
def test_pgd_is_exact_on_two_linear_classes_whatever_their_scale(attack, mask, norm, eps):
    model, images, labels = linear_problem(classes=2)
    masked, options = MASKS[mask](model), {"transfer_vgg11.steps": 50}
    report = advbench.evaluate(masked, images, labels, eps, norm, attacks=[attack], surrogate=masked, options=options)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, eps, norm))


def test_the_stable_cross_entropy_is_the_logarithm_of_the_usual_one():
    logits, labels = 3 * torch.randn(4, 9, 6), torch.randint(6, (9,))
    usual = sum(nn.functional.cross_entropy(draw.double(), labels, reduction="none") for draw in logits)
    torch.testing.assert_close(advbench.cross_entropy(logits, labels), usual.log().float())


def test_apgd_has_the_published_checkpoints():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("norm", "eps", "loss"), [("linf", 0.1, "dlr"), ("l2", 0.8, "ce")])
def test_apgd_follows_the_reference_step_for_step(norm, eps, loss):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 30), nn.Tanh(), nn.Linear(30, 6)).double()
    model[1].weight.data *= 8
    images = torch.rand(10, 3, 4, 4, dtype=torch.float64)
    labels, threat, visited = model(images).argmax(1), threat_of(norm, eps), []
    start = threat.sample(images)
    model.register_forward_pre_hook(lambda _model, inputs: visited.append(inputs[0].detach().clone()))

    def probe(points, _rows, _step):
        points = points.detach().requires_grad_()
        values = {"dlr": partial(dlr, advbench.Goal()), "ce": advbench.cross_entropy}[loss](model(points)[None], labels)
        return LossAndGradient(values.detach(), torch.autograd.grad(values.sum(), points)[0])

    ascend(probe, threat, images, start, apgd_rule(40), 40)
    library = APGDAttack(model, n_iter=40, norm=norm.capitalize(), eps=eps, loss=loss, device="cpu")
    library.init_hyperparam(images)
    torch.set_default_dtype(torch.float64)
    try:
        library.attack_single_run(images, labels, x_init=start)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(visited[:41], visited[41:], atol=1e-6, rtol=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("norm", "project"), [("linf", projection_linf), ("l2", projection_l2)])
def test_fab_moves_to_the_plane_as_the_reference_does(norm, project, seed):
    torch.manual_seed(seed)
    points, normal = (torch.rand(16, 2, 6, 6) * 1.4 - 0.2).clamp(0, 1), torch.randn(16, 2, 6, 6)
    rise = 8 * torch.randn(16)
    expected = project(points.flatten(1), normal.flatten(1), rise + (points * normal).sum((1, 2, 3)))
    torch.testing.assert_close(
        move_to_plane(points, normal, rise, threat_of(norm, 1)).flatten(1), expected, atol=5e-3, rtol=0
    )


@pytest.mark.parametrize("side", [3, 6, 7, 29])
def test_squares_bump_is_the_references(side):
    expected = SquareAttack(None, norm="L2", eps=1, device="cpu").eta(side)
    assert any(torch.allclose(_bump(side), form, atol=1e-6) for form in (expected, expected.T))


@pytest.mark.parametrize(("norm", "eps"), THREATS)
def test_square_is_as_strong_as_the_references(norm, eps):
    model, images, labels = linear_problem(count=100, shape=(1, 15, 15))
    library = SquareAttack(model, n_queries=600, norm=norm.capitalize(), eps=eps, resc_schedule=False, device="cpu")
    expected = (model(library.perturb(images, labels)).argmax(1) == labels).double().mean()
    report = advbench.evaluate(model, images, labels, eps, norm, attacks=["square"], options={"square.queries": 600})
    assert report.robust_accuracy <= expected + 0.02 < 0.9


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 12, 12), (1, 22, 36)])
def test_standard_runs_on_shapes_that_the_librarys_square_cannot_tile(shape):
    problem = linear_problem(count=6, classes=2, shape=shape)
    truth = truly_robust(*problem, 0.05, "l2")
    assert truth.any()
    assert torch.equal(advbench.evaluate(*problem, 0.05, "l2", "standard").scores.bool(), truth)


def test_a_black_box_attack_has_no_way_to_a_gradient():
    class Spy(advbench.Attack):
        name, black_box = "spy", True

        def __call__(self, target, images, labels, threat, randomness):
            assert not any(hasattr(target, name) for name in ("gradient", "model", "views", "through", "__call__"))
            assert not target.logits(images.requires_grad_()).requires_grad
            return images

    assert advbench.evaluate(*linear_problem(), attacks=[Spy()]).robust_accuracy == 1


def test_columns_that_do_not_apply_stay_empty():
    options = {"aa_eot.steps": 2, "square.queries": 2}
    whitebox, blackbox = (
        advbench.evaluate(*linear_problem(), suite=each, options=options) for each in ("whitebox", "blackbox")
    )
    assert [name for name, value in (whitebox.accuracies | blackbox.accuracies).items() if value is None] == [
        "frequency",
        "transfer_vgg11",
        "transfer_resnet18",
    ]


@needs_shared
def test_aa_eot_matches_the_reference_on_a_public_checkpoint():
    model, (images, labels) = public_model("resnet2b"), public_images("cifar10", 8)
    attacks = ["apgd-ce", "apgd-dlr", "apgd-t", "fab-t"]
    library = AutoAttack(model, norm="Linf", eps=2 / 255, seed=0, device="cpu", version="custom", attacks=attacks)
    library.apgd.n_restarts = library.apgd_targeted.n_restarts = library.fab.n_restarts = 1
    expected = model(library.run_standard_evaluation(images, labels)[0]).argmax(1) == labels
    assert torch.equal(advbench.evaluate(model, images, labels, 2 / 255, attacks=["aa_eot"]).scores.bool(), expected)
