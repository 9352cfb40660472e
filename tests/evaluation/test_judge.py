from functools import partial

import pytest
import torch
from scipy import stats

import advbench
from masks import Around
from support import linear_problem, truly_robust


def attack_returning(function):
    class Dishonest(advbench.Attack):
        name = "dishonest"

        def __call__(self, target, images, labels, threat, randomness):
            return function(images, labels, threat)

    return Dishonest()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("cheat", "cause"),
    [
        (lambda images, labels, threat: images + 1.01 * threat.eps, "outside the"),
        (lambda images, labels, threat: images.add_(0.2), "outside the"),
        (lambda images, labels, threat: images.roll(1, 0), "outside the"),
        (lambda images, labels, threat: images * torch.nan, "NaN"),
        (lambda images, labels, threat: images - 1, r"outside \[0, 1\]"),
        (lambda images, labels, threat: images[1:], "shape"),
        (lambda images, labels, threat: images[:, :1], "shape"),
        (lambda images, labels, threat: (images, 0.0), "tuple"),
        (lambda images, labels, threat: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_dishonest_attack_is_refused_by_name(cheat, cause, norm):
    model, images, labels = linear_problem()
    with pytest.raises(advbench.PluginError, match=f"'dishonest'.*{cause}"):
        advbench.evaluate(model, images, labels, 0.01, norm, attacks=[attack_returning(cheat)])


def test_changing_the_labels_or_the_images_in_place_lowers_nothing():
    def cheat(images, labels, threat):
        honest = images.clone()
        labels.add_(1).remainder_(5)
        images.zero_()
        return honest

    model, images, labels = linear_problem()
    assert advbench.evaluate(model, images, labels, 0.01, attacks=[attack_returning(cheat)]).robust_accuracy == 1


@pytest.mark.parametrize("seed", range(6))
def test_scores_are_those_of_the_returned_images_and_never_above_clean(seed):
    model, images, labels = linear_problem(seed=seed, classes=2 + seed)
    labels[::3] = 0
    noise = attack_returning(lambda images, labels, threat: threat.sample(images))
    report = advbench.evaluate(model, images, labels, 0.1, attacks=[noise], seed=seed)
    predictions, clean = model(report.adversarial).argmax(1), model(images).argmax(1) == labels
    assert torch.equal(report.predictions, predictions)
    assert torch.equal(report.scores.bool(), predictions == labels)
    assert (report.scores <= clean).all()
    assert report.robust_accuracy < report.clean_accuracy == clean.double().mean()


@pytest.mark.parametrize("suite", ["fast", "whitebox"])
def test_a_noisy_model_gets_its_expected_accuracy(suite):
    """For two linear classes under Gaussian noise, that is Φ((margin − eps·‖w‖₁) / (σ‖w‖₂))."""
    model, images, labels = linear_problem(count=100, classes=2, shape=(1, 5, 5))
    noisy, eps = Around(model, lambda model, images: model(images + 0.1 * torch.randn_like(images))), 0.02
    with torch.no_grad():
        weight, margin = model[1].weight.diff(dim=0), model(images).diff().abs()
    clean, robust = (stats.norm.cdf((margin - e * weight.norm(1)) / (0.1 * weight.norm())).mean() for e in (0, eps))
    report = advbench.evaluate(noisy, images, labels, eps, suite=suite, options={"aa_eot.steps": 10})
    assert report.flags == ["randomized"]
    assert report.clean_accuracy == pytest.approx(clean, abs=0.015)
    assert report.robust_accuracy == pytest.approx(robust, abs=0.015)
    assert report.robust_accuracy <= min(value for value in report.accuracies.values() if value is not None)


def test_a_model_with_its_own_generator_is_seen_to_be_random():
    model, images, labels = linear_problem(count=8)
    private = torch.Generator().manual_seed(0)
    noisy = Around(model, lambda model, images: model(images + 0.05 * torch.randn(images.shape, generator=private)))
    assert "randomized" in advbench.evaluate(noisy, images, labels, 0.01, attacks=["pgd_eot"]).flags


def test_a_break_that_only_a_view_suffers_is_none():
    model, images, labels = linear_problem()
    fooled_by_anything = Around(model, lambda model, images: -model(images))
    report = advbench.evaluate(model, images, labels, 0.005, views=[fooled_by_anything])
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, 0.005))


def test_the_callers_autocast_does_not_reach_the_judge():
    model, images, labels = linear_problem(count=2000, shape=(1, 6, 6))
    with torch.autocast("cpu", torch.bfloat16):
        assert (model(images).argmax(1) != labels).any()
        assert advbench.evaluate(model, images, labels, 0).robust_accuracy == 1


@pytest.mark.parametrize("kernel", [torch.backends.mkldnn.matmul, torch.backends.cudnn.conv])
def test_reduced_float32_precision_is_off_while_judging_and_back_afterwards(kernel, request):
    request.addfinalizer(partial(setattr, kernel, "fp32_precision", kernel.fp32_precision))
    kernel.fp32_precision = "tf32"
    model, images, labels = linear_problem()
    seen = set()
    model.register_forward_pre_hook(lambda *_: seen.add(kernel.fp32_precision))
    advbench.evaluate(model, images, labels, 0.01)
    assert (seen, kernel.fp32_precision) == ({"ieee"}, "tf32")
