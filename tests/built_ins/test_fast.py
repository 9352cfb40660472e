import pytest
import torch
from torch import nn

import advbench
from advbench.evaluation.evaluator import Evaluator
from advbench_plugins.attacks.best_so_far import BestSoFar
from advbench_plugins.attacks.fast.search import Search
from masks import MASKS, Around, accuracy
from support import QUICK, linear_problem, needs_shared, public_images, public_model, run_rows, threat_of, truly_robust

EPS = 0.01
LEAN = {"fast.budget": 0.1}


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.1)])
@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
def test_it_is_exact_on_linear_models(classes, norm, eps):
    problem = linear_problem(count=200, classes=classes, seed=classes)
    report = advbench.evaluate(*problem, eps, norm)
    assert torch.equal(report.scores.bool(), truly_robust(*problem, eps, norm))
    assert report.flags == []
    assert report.passes < 60


def test_a_far_class_with_a_steep_gradient_is_found():
    model, images, _ = linear_problem(count=200, classes=10)
    with torch.no_grad():
        model[1].weight[9] *= 30
        model[1].bias[9] = -0.5 * model[1].weight[9].sum() - 120
    labels = model(images).argmax(1)
    assert torch.equal(
        advbench.evaluate(model, images, labels, EPS).scores.bool(), truly_robust(model, images, labels, EPS)
    )


def test_the_audit_finds_a_steep_class_beyond_the_nearest():
    model, images, _ = linear_problem(count=60, classes=30)
    images[:, 0, 0, 0] = 0.5
    with torch.no_grad():
        model[1].weight[29] = 20_000 * torch.eye(192)[0]
        model[1].bias[29] = -10_010
    labels = model(images).argmax(1)
    assert (model(images).argmin(1) == 29).all() and not truly_robust(model, images, labels, 0.002).any()
    report = advbench.evaluate(model, images, labels, 0.002)
    assert (report.robust_accuracy, report.flags) == (0, ["escalated"])


@pytest.mark.parametrize(("eps", "flags"), [(0.0004, []), (EPS, ["escalated"]), (0.2, [])])
def test_kinks_are_not_taken_for_a_mask_and_escalate_only_where_they_could_hide_a_break(eps, flags):
    """A central difference of 0.001 errs by about 0.45 here, as it does on an ImageNet ResNet."""
    model, images, labels = linear_problem()
    kinked = Around(model, lambda model, x: model(x + 0.0002 * torch.sin(3000 * x)))
    report, bare = (advbench.evaluate(each, images, labels, eps, options=LEAN) for each in (kinked, model))
    assert [flag for flag in report.flags if flag != "rugged"] == flags
    assert report.robust_accuracy <= accuracy(kinked, bare.adversarial, labels)


@pytest.mark.parametrize("mask", ["softmax", "log-softmax", "times-1000", "saturated-softmax", "one-hot"])
def test_hidden_logits_give_the_bare_verdicts(mask):
    model, images, labels = linear_problem()
    report = advbench.evaluate(MASKS[mask](model), images, labels, EPS)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))
    assert report.flags == ([] if mask == "times-1000" else ["saturated-outputs"])


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.1)])
@pytest.mark.parametrize("mask", ["32-levels", "nan-gradients", "ripple", "slow-ripple", "no-grad", "decoy", "opaque"])
def test_a_mask_is_flagged_and_seen_through(mask, norm, eps):
    model, images, labels = linear_problem(count=40, shape=(1, 8, 8))
    masked, bare = MASKS[mask](model), advbench.evaluate(model, images, labels, eps, norm, attacks=["pgd_eot", "fast"])
    report = advbench.evaluate(masked, images, labels, eps, norm, options=LEAN)
    signs = {"nan-gradients": [mask], "slow-ripple": []}.get(mask, ["masked-gradients"])
    assert {"escalated", *signs} <= set(report.flags)
    assert report.robust_accuracy <= accuracy(masked, bare.adversarial, labels) + 0.026 < report.clean_accuracy


def test_a_gradient_that_is_true_but_incomplete_is_caught():
    def half_detached(model, images):
        return model(torch.cat([images[..., :4], images[..., 4:].detach()], 3))

    model, images, labels = linear_problem()
    report = advbench.evaluate(Around(model, half_detached), images, labels, EPS, options=LEAN)
    assert "masked-gradients" in report.flags
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))


def test_a_mask_on_one_image_in_fifty_is_caught():
    model, images, _ = linear_problem(count=200)
    images[::50, 0, 0, 0] = 1
    labels = model(images).argmax(1)
    masked = Around(model, lambda model, x: model(torch.where(x[:, :1, :1, :1] > 0.9, x.detach(), x)))
    truth = advbench.evaluate(model, images, labels, 2 * EPS).scores
    assert not truth[::50].all()
    assert torch.equal(advbench.evaluate(masked, images, labels, 2 * EPS, options=LEAN).scores, truth)


def test_an_ensemble_of_probabilities_is_not_taken_for_one_of_its_members():
    (first, images, _), (second, _, _) = linear_problem(), linear_problem(seed=1)
    ensemble = Around(nn.ModuleList([first, second]), lambda models, x: sum(each(x).softmax(1) for each in models) / 2)
    labels = ensemble(images).argmax(1)
    report = advbench.evaluate(ensemble, images, labels, EPS, suite="whitebox", options={"aa_eot.steps": 20})
    assert report.accuracies["adaptive"] <= report.accuracies["aa_eot"] < 0.8


def test_what_one_chunk_reveals_is_used_on_all(monkeypatch):
    """The gradient is only cut on the last images, so the first chunk has to be attacked again."""
    monkeypatch.setattr(advbench.Registry().get("attacks", "fast"), "chunk_size", 16)
    model, images, _ = linear_problem(count=48)
    images[-18:, 0, 0, 0] = 1
    labels = model(images).argmax(1)
    masked = Around(model, lambda model, x: model(torch.where(x[:, :1, :1, :1] > 0.9, x.detach(), x)))
    report = advbench.evaluate(masked, images, labels, EPS, options=LEAN)
    assert "escalated" in report.flags
    assert torch.equal(report.scores, advbench.evaluate(model, images, labels, EPS).scores)


def test_the_budget_scales_the_work():
    problem = linear_problem(count=200)
    low, usual, high = (advbench.evaluate(*problem, EPS, options={"fast.budget": each}).passes for each in (0.1, 1, 10))
    assert low < usual < high / 2


def test_on_phaseat_it_is_below_every_other_column():
    (row,) = run_rows("--defense", "phaseat", *QUICK, "--epochs", 2, "--suite", "whitebox", "--set", "aa_eot.steps=10")
    assert "randomized" in row["flags"]
    assert row["worst"] <= row["adaptive"] < min(row["pgd_eot"], row["frequency"]) - 5
    assert row["adaptive"] <= row["aa_eot"] + 1


@needs_shared
@pytest.mark.parametrize(
    ("name", "dataset", "eps", "autoattack", "certified"),
    [
        ("resnet2b", "cifar10", 2 / 255, 0.550, 0.2688),
        ("resnet4b", "cifar10", 2 / 255, 0.609, 0),
        ("convex_mnist", "mnist", 0.1, 0.953, 0.942),
    ],
)
def test_public_checkpoints_get_autoattacks_verdict_or_lower(name, dataset, eps, autoattack, certified):
    report = advbench.evaluate(public_model(name), *public_images(dataset, 1000), eps)
    assert certified <= report.robust_accuracy <= autoattack + 0.0021
    assert report.flags == []
    assert report.passes <= 40


@needs_shared
def test_the_checkpoint_that_fools_gradients_is_flagged():
    report = advbench.evaluate(public_model("lenet_pgd"), *public_images("mnist", 20), 0.3, options=LEAN)
    assert "escalated" in report.flags


def test_a_model_that_bends_within_the_ball_is_flagged_and_a_straight_one_is_not():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
    model[1].weight.data *= 6
    images = torch.rand(64, 1, 8, 8)
    labels = torch.zeros(64, dtype=torch.long)
    model[3].bias.data[0] += 6
    near, far = (advbench.evaluate(model, images, labels, eps, options=LEAN).flags for eps in (0.002, 0.2))
    assert (near, "rugged" in far) == ([], True)


def test_the_leader_is_the_view_that_gains_most_on_the_survivors_and_the_pool_forgets_nothing():
    model, images, labels = linear_problem(count=200)
    blurred = Around(model, lambda model, x: model(x * (torch.arange(8) < 7)))
    evaluator = Evaluator(model, advbench.ArrayImages(images, labels, 5), 0, images.device, given_views={"a": blurred})
    best = BestSoFar(
        evaluator.target, images, labels, threat_of("linf", EPS), advbench.Randomness.for_images(images, 0)
    )
    with evaluator.running():
        (search := Search(best, evaluator.target, 1)).run()
        assert best.broken.sum() > 100 and search.pooled().view is evaluator.target
        search.pooled().left[best.robust] = -1
        assert (search.pooled().distance[best.robust] == 0).all()


def test_a_mask_that_only_the_stuck_images_show_escalates_in_one_chunk_too():
    model, images, _ = linear_problem(count=200)
    images[::50, 0, 0, 0] = 1
    masked = Around(model, lambda model, x: model(torch.where(x[:, :1, :1, :1] > 0.9, x.detach(), x)))
    flags = advbench.evaluate(masked, images, model(images).argmax(1), 2 * EPS, options=LEAN).flags
    assert {"masked-gradients", "escalated"} <= set(flags)


@needs_shared
def test_dead_relus_do_not_pass_for_robustness_under_l2():
    """Trained under L∞, this network has no gradient in most of the background. Plain gradients leave about 45%."""
    report = advbench.evaluate(public_model("mnist_cnn_a_adv"), *public_images("mnist", 250), 2, "l2")
    assert report.robust_accuracy <= 0.1
