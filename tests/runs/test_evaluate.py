"""`advbench.evaluate` on the inputs that trip other tools."""

import copy
import gc
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import advbench
from advbench.evaluation.evaluator import Evaluator
from masks import MASKS, Around
from support import linear_problem, truly_robust

EPS = 0.01
SHORT = {"aa_eot.steps": 5, "pgd_eot.steps": 5, "square.queries": 300}


def small_network():
    network = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.5), nn.Flatten(), nn.Linear(8 * 6 * 6, 4)
    )
    images = torch.rand(40, 3, 8, 8)
    network(images)
    return network, images, copy.deepcopy(network).eval()(images).argmax(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images, labels: (8 * images - 4, labels), r"\[-2.*, (2|1\.9).*\].*normalisation inside the model"),
        (lambda images, labels: (255 * images, labels), r"191.*normalisation inside the model"),
        (lambda images, labels: (images * torch.nan, labels), "nan|NaN"),
        (lambda images, labels: (images, labels[1:]), "64 images.*63"),
        (lambda images, labels: (images, labels + 3), "5 classes"),
        (lambda images, labels: (images, labels - 1), "negative"),
        (lambda images, labels: (images[:0], labels[:0]), "at least one"),
        (lambda images, labels: (images[:, :2], labels), "shapes cannot be multiplied.*×2×8×8"),
    ],
)
def test_bad_input_is_named(change, message):
    model, images, labels = linear_problem()
    with pytest.raises(advbench.InputError, match=message):
        advbench.evaluate(model, *change(images, labels), EPS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"suite": "fsat"}, "'fast'"),
        ({"options": {"fast.buget": 2}}, "'budget'"),
        ({"batch_size": 0}, "batch"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(advbench.InputError, match=message):
        advbench.evaluate(*linear_problem(), **arguments)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, images, labels: (model, images.numpy(), labels.numpy().astype("int32")),
        lambda model, images, labels: (model, images.double(), labels.tolist()),
        lambda model, images, labels: (model, images.to(memory_format=torch.channels_last), labels),
        lambda model, images, labels: (model, images.mT.contiguous().mT, labels),
        lambda model, images, labels: (model, images.clone().requires_grad_(), labels),
        lambda model, images, labels: (copy.deepcopy(model).double(), images, labels),
        lambda model, images, labels: (Around(model, lambda model, x: (model(x), None)), images, labels),
        lambda model, images, labels: (
            Around(model, lambda model, x: SimpleNamespace(logits=model(x))),
            images,
            labels,
        ),
        lambda model, images, labels: (Around(model, lambda model, x: model[1](x.view(len(x), -1))), images, labels),
        lambda model, images, labels: (Around(model, lambda model, x: model(x.mul_(2) / 2)), images, labels),
        lambda model, images, labels: (lambda x: model(x), images, labels),
        lambda model, images, labels: (torch.jit.trace(model, images), images, labels),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_every_form_of_input_gets_the_exact_answer(change):
    problem = linear_problem()
    report = advbench.evaluate(*change(*problem), EPS)
    assert torch.equal(report.scores.bool(), truly_robust(*problem, EPS))
    assert report.flags == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_models_that_resist_inspection():
    model, images, labels = linear_problem(count=24)
    with torch.inference_mode():
        built_for_inference = copy.deepcopy(model)
    through_numpy = Around(model, lambda model, x: model(torch.from_numpy(x.numpy())))
    for form in (built_for_inference, through_numpy, torch.jit.trace(MASKS["softmax"](model), images)):
        report = advbench.evaluate(form, images, labels, EPS, options={"fast.budget": 0.1})
        assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_still_attacks(context):
    model, images, labels = linear_problem()
    with context():
        report = advbench.evaluate(model, images.clone(), labels.clone(), EPS)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_half_precision(dtype):
    model, images, labels = linear_problem(count=24)
    report = advbench.evaluate(copy.deepcopy(model).to(dtype), images, labels, EPS, options={"fast.budget": 0.1})
    assert report.robust_accuracy == pytest.approx(
        truly_robust(model, images, labels, EPS).double().mean().item(), abs=0.09
    )


def test_bytes_are_scaled():
    model, images, _ = linear_problem()
    pixels = (images * 255).byte()
    labels = model(pixels / 255).argmax(1)
    assert torch.equal(
        advbench.evaluate(model, pixels, labels, EPS).scores.bool(), truly_robust(model, pixels / 255, labels, EPS)
    )


def test_a_radius_of_zero_gives_the_clean_accuracy():
    model, images, labels = linear_problem()
    labels[:16] = (labels[:16] + 1) % 5
    report = advbench.evaluate(model, images, labels, 0, suite="whitebox")
    assert report.robust_accuracy == report.clean_accuracy == 0.75


@pytest.mark.parametrize("suite", ["fast", "whitebox", "blackbox", "standard", "fourier"])
@pytest.mark.parametrize(("classes", "norm"), [(2, "linf"), (3, "l2"), (1000, "linf")])
def test_any_number_of_classes_on_oblong_images(suite, classes, norm):
    model, images, labels = linear_problem(count=4, classes=classes, shape=(1, 20, 36))
    eps = 0.05 if norm == "linf" else 1.0
    assert not truly_robust(model, images, labels, eps, norm).any()
    report = advbench.evaluate(model, images, labels, eps, norm, suite, options=SHORT, surrogate=model)
    assert torch.equal(report.scores.bool(), model(report.adversarial).argmax(1) == labels)
    assert suite == "fourier" or report.robust_accuracy == 0


@pytest.mark.parametrize("suite", ["fast", "whitebox", "blackbox"])
def test_one_image_and_all_wrong_images(suite):
    model, images, labels = linear_problem()
    one = advbench.evaluate(model, images[:1], labels[:1], 1e-5, suite=suite, options=SHORT)
    wrong = advbench.evaluate(model, images, (labels + 1) % 5, EPS, suite=suite, clean_check=False)
    assert (one.robust_accuracy, wrong.robust_accuracy) == (1, 0)
    assert torch.equal(wrong.adversarial, images)


def test_a_model_in_train_mode_is_judged_in_eval_mode_and_left_as_it_was():
    network, images, labels = small_network()
    network[1].eval()
    network[0].bias.requires_grad_(False)
    network[0].weight.grad = torch.ones_like(network[0].weight)
    before, pixels = copy.deepcopy(network), images.clone()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    report = advbench.evaluate(network, images, labels, 0.005)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    assert [each.training for each in network.modules()] == [each.training for each in before.modules()]
    assert [each.requires_grad for each in network.parameters()] == [each.requires_grad for each in before.parameters()]
    torch.testing.assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [each.grad is None for each in network.parameters()] == [False] + [True] * 5
    assert (network[0].weight.grad == 1).all()
    assert torch.equal(images, pixels)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in network.modules())
    assert report.clean_accuracy == 1
    assert torch.equal(report.scores, advbench.evaluate(before.eval(), images, labels, 0.005).scores)


@pytest.mark.parametrize(
    ("attack", "noisy"), [("fast", False), ("aa_eot", False), ("square", False), ("pgd_eot", True)]
)
def test_the_batch_size_changes_no_verdict(attack, noisy):
    network, images, labels = small_network()
    model = MASKS["input-noise"](network) if noisy else network
    first, *others = (
        advbench.evaluate(model, images[:12], labels[:12], 0.01, attacks=[attack], options=SHORT, batch_size=size)
        for size in (1, 7, 256)
    )
    assert 0 < first.robust_accuracy < 1
    for other in others:
        torch.testing.assert_close(other.scores, first.scores, atol=0.02, rtol=0)


def test_a_verdict_does_not_depend_on_the_other_images():
    network, images, labels = small_network()
    whole, part = (advbench.evaluate(network, images[rows], labels[rows], 0.005) for rows in (slice(40), slice(9, 30)))
    assert 0 < part.robust_accuracy < 1
    assert torch.equal(whole.scores[9:30], part.scores)


@pytest.mark.parametrize("most", [3, 20])
def test_a_batch_too_large_for_memory_shrinks(most):
    def cramped(model, images):
        if len(images) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(images)

    model, images, labels = linear_problem()
    report = advbench.evaluate(Around(model, cramped), images, labels, EPS)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))


def test_nan_logits_count_as_wrong():
    model, images, labels = linear_problem()
    images[:10, 0, 0, 0] = 1
    labels = model(images).argmax(1)
    broken = Around(model, lambda model, x: model(x).masked_fill(x[:, 0, 0, :1] > 0.9, torch.nan))
    report = advbench.evaluate(broken, images, labels, EPS)
    assert report.flags == ["nan-logits"]
    assert report.clean_accuracy == 54 / 64
    assert report.scores.bool().tolist() == [False] * 10 + truly_robust(model, images, labels, EPS)[10:].tolist()


def test_passes_are_what_the_model_sees():
    model, images, labels = linear_problem()
    seen = []

    def counted(model, images):
        logits = model(images)
        seen.append(len(images))
        if logits.requires_grad:
            logits.register_hook(lambda gradient: seen.append(len(gradient)))
        return logits

    report = advbench.evaluate(Around(model, counted), images, labels, EPS)
    # Replaying its operations costs passes too, which the model does not see.
    assert 0 <= report.passes - sum(seen) / 64 < 1


def test_garbage_from_between_chunks_does_not_pile_up():
    class Cycle:
        pass

    model, images, labels = linear_problem()
    evaluator = Evaluator(model, advbench.ArrayImages(images, labels, 5), 0, torch.device("cpu"))
    garbage = Cycle()
    garbage.itself, left, garbage = garbage, weakref.ref(garbage), None
    evaluator.clean(range(8))
    assert left() is None
    assert gc.get_freeze_count() == 0
