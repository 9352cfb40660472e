"""L1, L0, patches, unions, targets, 8-bit images and smallest radii, against closed forms on a linear model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch.nn import functional

import advbench
from advbench import InputError, Randomness, Registry
from support import cli, linear_problem, run_rows
from tiny_runs import TINY, write

RADII = {"linf": 0.008, "l2": 0.09, "l1": 0.4, "l0": 1, "patch": 2}
MODEL, IMAGES, _ = linear_problem(48)
IMAGES = (IMAGES * 255).round() / 255
# Wider margins, so that a few pixels do not break every image.
SPARSE_IMAGES = (
    0.5
    + 0.2
    * MODEL[1].weight.detach()[torch.arange(48) % 5].view(IMAGES.shape)
    * torch.linspace(0.1, 1, 48).view(-1, 1, 1, 1)
).clamp(0, 1)


@torch.no_grad()
def most_gain(images, norm, eps):
    """Images × classes: how far each class can gain on the predicted one, within the threat and [0, 1]."""
    weight = MODEL[1].weight
    slopes = weight - weight[MODEL(images).argmax(1)][:, None]
    flat = images.flatten(1)[:, None]
    room = torch.where(slopes > 0, 1 - flat, flat)
    eps = torch.as_tensor(eps).view(-1, 1, 1)
    if norm == "linf":
        return (slopes.abs() * room.minimum(eps)).sum(2)
    if norm == "l2":
        return eps[..., 0] * slopes.norm(dim=2)
    if norm == "l1":
        steepest, order = slopes.abs().sort(descending=True)
        room = room.gather(2, order)
        return (steepest * (eps - room.cumsum(2) + room).clamp_min(0).minimum(room)).sum(2)
    worth = (slopes.abs() * room).unflatten(2, images.shape[1:]).sum(2)
    if norm == "patch":
        return (functional.avg_pool2d(worth, int(eps), 1) * int(eps) ** 2).amax((2, 3))
    return (worth.flatten(2).sort(descending=True).values * (torch.arange(64) < eps)).sum(2)


@torch.no_grad()
def exactly_robust(images, norm, eps):
    logits = MODEL(images)
    return (logits + most_gain(images, norm, eps) <= logits.amax(1, keepdim=True)).all(1)


def evaluate(images=IMAGES, model=MODEL, **options):
    return advbench.evaluate(model, images, MODEL(images).argmax(1), **options)


@pytest.fixture
def linear():
    np.savez("points.npz", images=IMAGES.numpy(), labels=MODEL(IMAGES).argmax(1).numpy())
    write("net.py", "from support import linear_problem\ndef net():\n    return linear_problem()[0]\n")
    return "--model", "net.py:net", "--dataset", "points.npz"


def percent(robust):
    return pytest.approx(100 * float(robust.double().mean()), abs=1e-3)


@pytest.mark.parametrize(("norm", "eps"), [("l1", 4), ("l0", 3), ("patch", 2)])
def test_fast_gives_the_closed_form_and_square_comes_near(norm, eps):
    exact = exactly_robust(SPARSE_IMAGES, norm, eps)
    report = evaluate(SPARSE_IMAGES, norm=norm, eps=eps)
    assert torch.equal(report.scores.bool(), exact) and 0 < exact.sum() < len(exact) and not report.flags
    queried = evaluate(SPARSE_IMAGES, norm=norm, eps=eps, attacks=["square"], options={"square.queries": 1000})
    assert 0 <= queried.robust_accuracy - report.robust_accuracy < 0.25


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("norm", ["l1", "l0", "patch"])
def test_every_move_stays_in_the_threat(norm, seed):
    torch.manual_seed(seed)
    images = (torch.rand(3, 1 + 2 * (seed % 2), 3 + 2 * seed, 12 - seed) * 1.4 - 0.2).clamp(0, 1)
    threat, draws = Registry().threat(norm, (1, 2, 5, 3, 200, 4)[seed]), Randomness.for_images(images, seed)
    ball, gradient = threat.around(images), torch.randn_like(images)
    far = threat.project(images + 3 * torch.randn_like(images), images)
    nearby = ball.neighbours(far, gradient, 16, draws).unbind(1)
    for points in (far, threat.sample(images, draws), ball.advance(far, gradient, 1, {}), *nearby):
        change = (points - images).double()
        assert points.min() >= -1e-6 and points.max() <= 1 + 1e-6
        if norm == "l1":
            assert change.abs().sum((1, 2, 3)).max() <= threat.eps * (1 + 1e-5)
        for places in (each.any(0).nonzero() for each in change if norm != "l1" and each.any()):
            assert (len(places) if norm == "l0" else (places.amax(0) - places.amin(0)).max() + 1) <= threat.eps
    assert threat.contains(far, images).all()
    torch.testing.assert_close(threat.project(far, images), far, atol=1e-5, rtol=0)


def test_the_l1_projection_is_the_reference_librarys():
    from pyautoattack.autopgd_base import L1_projection

    images, change = torch.rand(8, 3, 6, 6), torch.randn(8, 3, 6, 6)
    theirs = images + change + L1_projection(images, change, 5.0)
    torch.testing.assert_close(Registry().threat("l1", 5).project(images + change, images), theirs, atol=1e-4, rtol=0)


def test_the_reference_autoattack_serves_l1():
    images = SPARSE_IMAGES[:4]
    assert not exactly_robust(images, "l1", 4).any()
    assert evaluate(images, norm="l1", eps=4, suite="standard").robust_accuracy == 0


@pytest.mark.parametrize(("norm", "eps"), [("l1", 4), ("l0", 3)])
def test_a_sparse_threat_sees_through_a_mask_or_gives_no_rank(norm, eps):
    images = SPARSE_IMAGES[::3]
    exact = float(exactly_robust(images, norm, eps).double().mean())
    rounded = evaluate(images, lambda points: MODEL((points * 255).round() / 255), norm=norm, eps=eps)
    assert rounded.robust_accuracy <= exact + 1 / 16 and "unreliable" not in rounded.flags
    weight, bias = (each.detach().numpy() for each in MODEL[1].parameters())
    hidden = evaluate(
        images,
        lambda points: (points.detach().cpu().flatten(1).numpy() @ weight.T + bias).argmax(1),
        norm=norm,
        eps=eps,
    )
    assert "unreliable" in hidden.flags


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
def test_the_smallest_radii_are_the_closed_forms(norm):
    images = SPARSE_IMAGES if norm in ("l1", "l0") else IMAGES
    labels = MODEL(images).argmax(1).index_fill(0, torch.tensor(0), (int(MODEL(images)[0].argmax()) + 1) % 5)
    report = advbench.evaluate(MODEL, images, labels, norm=norm, suite="radius")
    radii = report.radii[1:]
    assert report.radii[0] == 0 and not report.flags and report.robust_accuracy == 0
    assert not exactly_robust(images[1:], norm, radii).any()
    assert exactly_robust(images[1:], norm, radii - 1 if norm == "l0" else 0.995 * radii - 2e-5).all()


def test_the_radii_of_a_model_with_no_gradient_come_from_a_view_or_the_whole_search():
    weight, bias = (each.detach().numpy() for each in MODEL[1].parameters())
    models = (
        MODEL,
        lambda each: MODEL(each.detach()),
        lambda each: each.detach().cpu().flatten(1).numpy() @ weight.T + bias,
    )
    plain, cut, hidden = (evaluate(SPARSE_IMAGES[20:24], model, suite="radius") for model in models)
    assert (cut.radii <= 1.01 * plain.radii).all()
    assert "radius-by-radius" in hidden.flags and (hidden.radii <= 1.15 * plain.radii).all()


def test_radii_and_fixed_boards_share_their_breaks(linear):
    (weak,) = run_rows(*linear, "--eps", 0.008, "--attack", "pgd_eot", "--set", "pgd_eot.steps=1")
    (row,) = run_rows(*linear, "--suite", "radius")
    radii = evaluate(suite="radius").radii
    assert row["median_low"] < row["median_radius"] == pytest.approx(float(radii.quantile(0.5)), rel=1e-3)
    run_rows(*linear, "--eps", 0.008, "--attack", "aa_eot", "--set", "aa_eot.steps=1")
    (overall,) = advbench.read_board("leaderboards/points_linf_0.008.csv")
    assert overall["worst"] == percent(exactly_robust(IMAGES, "linf", 0.008)) and overall["worst"] < weak["worst"]
    assert cli("verify", "--trust").exit_code == 0
    page = (advbench.publish().folder / "points_linf_radius.html").read_text("utf-8")
    assert "Median radius" in page and "Accuracy against the radius" in page


def test_a_union_is_the_worst_of_its_members_and_reuses_them(linear):
    members = [exactly_robust(IMAGES, norm, RADII[norm]) for norm in ("linf", "l2", "l1")]
    exact, words = torch.stack(members).all(0), ("--norm", "linf+l2+l1", "--eps", "0.008+0.09+0.4")
    assert 0 < exact.sum() < max(each.sum() for each in members)
    assert torch.equal(evaluate(norm="linf+l2+l1", eps="0.008+0.09+0.4").scores.bool(), exact)
    (alone,) = run_rows(*linear, "--eps", 0.008)
    stored = {path: path.read_bytes() for path in Path("runs", alone["run"], "results").iterdir()}
    (row,) = run_rows(*linear, *words)
    assert (row["norm"], row["eps"], row["worst"]) == (*words[1::2], percent(exact))
    assert stored == {path: path.read_bytes() for path in Path("runs", alone["run"], "results").iterdir()}
    assert advbench.read_board("leaderboards/points_l1_0.4.csv")[0]["worst"] == percent(members[2])
    assert cli("verify", "--trust").exit_code == 0 and len(advbench.publish().boards) == 8


def test_a_targeted_run_is_the_linear_programs_and_has_its_own_board(linear):
    logits, weight = MODEL(IMAGES).detach(), MODEL[1].weight.detach()
    labels, eps = logits.argmax(1), 0.025

    def best_lead(own, target):
        others = torch.arange(5) != target
        slopes, gaps = (weight - weight[target])[others], (own[target] - own)[others]
        limits = [(-eps, eps)] * 192 + [(None, None)]
        return -linprog(
            [0] * 192 + [-1], torch.cat([slopes, torch.ones(4, 1)], 1).numpy(), gaps.numpy(), bounds=limits
        ).fun

    leads = torch.tensor([best_lead(own, (label + 1) % 5) for own, label in zip(logits, labels, strict=True)])
    report = evaluate(eps=eps, targets=(labels + 1) % 5)
    assert (
        torch.equal(report.scores.bool()[leads.abs() > 0.02], (leads < 0)[leads.abs() > 0.02])
        and 0.1 < report.robust_accuracy < 0.9
    )
    assert (report.predictions == (labels + 1) % 5)[report.scores == 0].all()
    assert evaluate(eps=0.5, targets=2).scores.bool().tolist() == (labels == 2).tolist()
    (row,) = run_rows(*linear, "--eps", eps, "--target", "next")
    assert row["worst"] == percent(report.scores) and Path("leaderboards/points_linf-target-next_0.025.csv").exists()
    assert (
        run_rows(*linear, "--eps", eps)[0]["worst"] < run_rows(*linear, "--eps", eps, "--target", "random")[0]["worst"]
    )
    assert cli("verify", "--trust").exit_code == 0


@pytest.mark.parametrize(("norm", "eps"), [("linf", 2.6 / 255), ("l2", 0.15), ("l1", 0.6), ("l0", 1)])
def test_eight_bit_breaks_survive_saving(norm, eps, linear):
    report = evaluate(norm=norm, eps=eps, eight_bit=True)
    saved = (report.adversarial * 255).round().byte() / 255
    assert torch.equal(MODEL(saved).argmax(1) == MODEL(IMAGES).argmax(1), report.scores.bool())
    assert Registry().threat(norm, eps).contains(saved, IMAGES).all()
    assert (
        report.scores.bool() <= exactly_robust(IMAGES, norm, {"linf": 2 / 255, "l0": 1}.get(norm, 0.97 * eps))
    ).all()
    (row,) = run_rows(*linear, "--norm", norm, "--eps", eps, "--eight-bit")
    assert (row["norm"], row["worst"]) == (f"{norm}, 8-bit", percent(report.scores))
    assert cli("verify", "--trust").exit_code == 0


@pytest.mark.parametrize(("norm", "eps"), [("l1", "1"), ("linf+l1", "0.06+1")])
def test_adversarial_training_helps_under_l1(norm, eps):
    rows = run_rows(*TINY, "--defense", "normal,pgd_at,fbf", "--norm", norm, "--eps", eps, "--epochs", 12)
    normal, *trained = (row["worst"] for row in rows)
    assert min(trained) > normal


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"norm": "l0", "eps": 2.5}, "whole number"),
        ({"norm": "linf+l2", "eps": 0.1}, "2 radii"),
        ({"norm": "l2+l2", "eps": "1+2"}, "twice"),
        ({"targets": 5}, "from 0 to 4"),
        ({"targets": [0, 1]}, "each of the 48"),
        ({"targets": "next", "suite": "standard"}, "applies"),
        ({"images": SPARSE_IMAGES, "eight_bit": True}, "grey levels"),
        ({"norm": "patch", "suite": "radius"}, "applies"),
    ],
)
def test_a_request_that_makes_no_sense_names_the_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(**options)


def test_no_core_file_names_these_threats():
    sources = "".join(path.read_text("utf-8") for path in Path(advbench.__file__).parent.rglob("*.py"))
    assert not [name for name in ("l0", "l1", "patch") if f'"{name}"' in sources]
