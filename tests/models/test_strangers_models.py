"""Models as other people write them get the closed form's figure, or a refusal that names the cause."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import advbench
from masks import Around
from support import cli, linear_problem, truly_robust
from tiny_runs import write

EPS = 0.01
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_exact(form, problem, attack="fast", **options):
    report = advbench.evaluate(form, *problem[1:], EPS, attacks=[attack], **options)
    assert torch.equal(report.scores.bool(), truly_robust(*problem, EPS))
    assert "unreliable" not in report.flags
    return report


def small_cnn(**norm):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, **norm), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4)
    network, images = nn.Sequential(*layers), torch.rand(40, 3, 8, 8)
    network(images)
    return network.eval(), images, network(images).argmax(1)


def through_a_file(module):
    torch.jit.save(module, "model.pt")
    return torch.jit.load("model.pt")


@pytest.mark.parametrize(
    "form",
    [
        lambda model, images: through_a_file(torch.jit.script(model)),
        lambda model, images: through_a_file(torch.jit.trace(model, images)),
        lambda model, images: torch.compile(model),
        lambda model, images: torch.export.export(model, (images[:5],)).module(),
        lambda model, images: torch.export.export(
            model, (images,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        ).module(),
    ],
    ids=["scripted", "traced", "compiled", "exported for five", "exported"],
)
def test_a_packaged_model_gets_the_plain_ones_verdict_at_its_cost(form):
    model, images, labels = small_cnn()
    plain, packaged = (advbench.evaluate(each, images, labels, 0.004) for each in (model, form(model, images)))
    assert 0 < plain.robust_accuracy < 1 and torch.equal(plain.scores, packaged.scores)
    assert packaged.flags == plain.flags and packaged.passes < 1.5 * plain.passes


class HandWritten(torch.autograd.Function):
    """As in diffusion models' code: it asks for the weights' gradients whether or not they want any."""

    @staticmethod
    def forward(ctx, model, images, *weights):
        ctx.model, ctx.images, ctx.weights = model, images, weights
        return model(images)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            logits = ctx.model(images := ctx.images.detach().requires_grad_())
        return None, *torch.autograd.grad(logits, (images, *ctx.weights), gradient)


def overwriting(model, images):
    return model(images.mul(1e-3).tanh().mul_(1e3))


@pytest.mark.parametrize("attack", ["fast", "aa_eot", "autoattack"])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: HandWritten.apply(model, x, *model.parameters()),
        overwriting,
    ],
    ids=["re-entrant", "not re-entrant", "hand-written", "overwriting"],
)
def test_an_unusual_backward_pass_keeps_its_gradient(call, attack):
    model, *_ = problem = linear_problem(count=16 if attack == "fast" else 4, classes=3)
    report = assert_exact(Around(model, call), problem, attack)
    assert report.flags == []
    assert attack == "autoattack" or report.passes < 1.5 * assert_exact(model, problem, attack).passes
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def failing_backward(model, most):
    def fail(gradient):
        if len(gradient) > most:
            raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")

    def call(model, images):
        if images.requires_grad:
            images.register_hook(fail)
        return model(images)

    return Around(model, call)


@pytest.mark.parametrize("attack", ["fast", "aa_eot"])
def test_a_backward_pass_that_fails_gets_a_smaller_batch_or_is_an_error(attack):
    model, images, labels = problem = linear_problem(count=16, classes=3)
    assert assert_exact(failing_backward(model, 3), problem, attack).flags == []
    with pytest.raises(advbench.ModelError, match=r"backward pass failed.*CUBLAS_STATUS_ALLOC_FAILED"):
        advbench.evaluate(failing_backward(model, 0), images, labels, EPS, attacks=[attack])
    assert advbench.evaluate(failing_backward(model, 0), images, labels, EPS, attacks=["noise"]).clean_accuracy == 1


def only_for(size):
    return lambda model, x: model[1](x.view(size, -1))


@pytest.mark.parametrize(
    "call",
    [
        *map(only_for, (1, 8, 100)),
        lambda model, x: model(x).squeeze(),
        lambda model, x: model[1](x.flatten(1).squeeze()).log_softmax(1),
        lambda model, x: model(x)[..., None, None],
        lambda model, x: (x.flatten(1), model(x)),
        lambda model, x: (x, model(x)),
        lambda model, x: {"features": x.flatten(1)[:, :5], "out": model(x)},
    ],
    ids=["1", "8", "100", "squeezed", "squeezed within", "1×1 maps", "features first", "maps first", "mapping"],
)
def test_any_batch_size_and_any_shape_of_output(call):
    problem = linear_problem(count=33)
    assert set(assert_exact(Around(problem[0], call), problem).flags) <= {"saturated-outputs"}


@pytest.mark.parametrize("finish", [lambda z: z, lambda z: z[:, None], torch.sigmoid, lambda z: (z > 0).long()])
def test_one_output_for_two_classes(finish):
    problem = linear_problem(classes=2)
    assert_exact(Around(problem[0], lambda model, x: finish(model(x).diff()[:, 0])), problem)


@pytest.mark.parametrize("kind", [torch.long, torch.float32, torch.bool])
def test_one_hot_labels(kind):
    model, images, labels = linear_problem()
    report = advbench.evaluate(model, images, nn.functional.one_hot(labels).to(kind), EPS)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))


def test_a_function_around_a_module_of_another_type():
    model, *_ = problem = linear_problem()
    double = copy.deepcopy(model).double()
    assert_exact(lambda images: double(images), problem)


@pytest.mark.parametrize(
    ("fault", "named"), [(KeyError("stem"), "KeyError: 'stem'"), (OSError("no licence"), "licence")]
)
def test_a_failure_is_reported_with_its_own_cause(fault, named):
    def fail(_images):
        raise fault

    with pytest.raises(advbench.ModelError, match=named):
        advbench.evaluate(fail, *linear_problem()[1:], EPS)


def test_a_faster_copy_that_fails_late_is_dropped():
    model, *_ = problem = linear_problem()

    def call(given, images):
        if given is not model and len(images) != 8:
            raise RuntimeError("only the original can do this")
        return given(images)

    assert_exact(Around(model, call), problem)


@pytest.mark.parametrize("batch_size", [4, 256])
def test_dependence_on_the_batch_is_refused_by_name(batch_size):
    network, images, labels = small_cnn(track_running_stats=False)
    with pytest.raises(advbench.InputError, match=r"rest of its batch.*BatchNorm without running statistics"):
        advbench.evaluate(network, images, labels, EPS, batch_size=batch_size)


def test_a_model_that_adapts_at_test_time_is_refused_and_left_as_it_was():
    def adapt(model, images):
        with torch.enable_grad():
            logits = model(images.detach())
            (-(logits.softmax(1) * logits.log_softmax(1)).sum()).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return model(images)

    model, images, labels = linear_problem()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(advbench.InputError, match="keeps state between calls"):
        advbench.evaluate(Around(model, adapt), images, labels, EPS)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[1].weight.grad is None


def test_a_slight_dependence_on_the_batch_gives_one_figure_that_verifies():
    model, images, labels = linear_problem(count=12)
    np.savez("images.npz", images=images.numpy(), labels=labels.numpy())
    source = """
        from support import linear_problem
        from masks import Around
        def load():
            return Around(linear_problem()[0], lambda model, x: model(x + 0.02 * (x.mean(0) - x)))
    """
    words = ("--model", f"{write('slight.py', source)}:load", "--dataset", "images.npz")
    for size in (3, 64):
        assert cli("run", *words, "--eps", EPS, "--batch-size", size, "--out", size).exit_code == 0
        (row,) = advbench.read_board(f"{size}/leaderboards/images_linf_0.01.csv")
        assert row["worst"] == pytest.approx(
            100 * float(truly_robust(model, images, labels, EPS).double().mean()), abs=0.01
        )
        assert "batch-dependent" in row["flags"] and cli("verify", *words, "--out", size).exit_code == 0


class Remembering(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("memory", torch.zeros(5))

    def forward(self, images):
        logits = self.model(images) + self.memory
        self.memory.lerp_(logits.detach().mean(0), 0.5)
        return logits


def with_a_history(model):
    history = [0]

    def call(images):
        history.append(model(images).detach().mean(0))
        return model(images) + history[-2]

    return call


def tiring(model):
    calls = itertools.count()
    return lambda images: model(images) * (1 if next(calls) < 40 else 3)


@pytest.mark.parametrize("stateful", [Remembering, with_a_history, tiring])
def test_state_between_calls_is_refused_by_name(stateful):
    model, images, labels = linear_problem()
    with pytest.raises(advbench.InputError, match="keeps state between calls"):
        advbench.evaluate(form := stateful(model), images, labels, EPS)
    assert not getattr(form, "memory", torch.zeros(1)).any()


def test_a_counter_is_no_state_and_a_private_generator_is_randomness():
    model, images, labels = problem = linear_problem()

    class Counting(Around):
        calls = 0

        def forward(self, images):
            self.calls += 1
            return self.model(images)

    assert assert_exact(Counting(model, None), problem).flags == []
    chance = np.random.default_rng(0)
    noisy = Around(model, lambda model, x: model(x) + x.new_tensor(chance.normal(size=(len(x), 5))))
    assert "randomized" in advbench.evaluate(noisy, images, labels, EPS, attacks=["pgd_eot"]).flags


def test_a_function_around_a_module_in_train_mode_changes_nothing():
    network, images, labels = small_cnn()
    before = copy.deepcopy(network.train().state_dict())
    with pytest.raises(advbench.InputError, match=r"BatchNorm that is in training mode: call \.eval"):
        advbench.evaluate(lambda x: network(x), images, labels, EPS)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert network.training


def test_a_lack_of_memory_for_the_graph_is_no_zero_gradient():
    def cramped(model, images):
        if images.requires_grad:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(images)

    model, images, labels = linear_problem()
    with pytest.raises(advbench.ModelError, match="out of memory"):
        advbench.evaluate(Around(model, cramped), images, labels, EPS, attacks=["aa_eot"])
