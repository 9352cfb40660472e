"""With no view supplied, `fast` sees through defenses that once fooled the field, or says that it cannot."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.functional import cross_entropy, one_hot

import advbench
from advbench_plugins.attacks.views.discovery import Discovery
from advbench_plugins.attacks.views.traced import Readout, Traced
from masks import Around, accuracy
from support import cli, linear_problem, truly_robust
from tiny_runs import write

EPS = 0.01
LEAN = {"fast.budget": 0.3}
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_matches_the_expert(defended, surrogate, images, labels, eps=EPS, draws=1):
    expert = accuracy(defended, advbench.evaluate(surrogate, images, labels, eps).adversarial, labels, draws)
    report = advbench.evaluate(defended, images, labels, eps, options=LEAN)
    assert report.robust_accuracy <= expert + 0.02 < report.clean_accuracy - 0.1
    assert "unreliable" not in report.flags


def test_three_networks_that_vote():
    model, images, _ = linear_problem()
    members = nn.ModuleList(copy.deepcopy(model) for _ in range(3))
    for member in members:
        member[1].weight.data += 0.3 * (noise := torch.randn(5, 192))
        member[1].bias.data -= 0.15 * noise.sum(1)
    vote = Around(members, lambda members, x: sum(one_hot(each(x).argmax(1), 5) for each in members).float())
    summed = Around(members, lambda members, x: sum(each(x) for each in members))
    assert_matches_the_expert(vote, summed, images, vote(images).argmax(1))


@pytest.mark.parametrize(
    "votes",
    [
        lambda classify, x: sum(classify(x) for _ in range(5)),
        lambda classify, x: classify(x.repeat(5, 1, 1, 1)).view(5, len(x), -1).sum(0),
        lambda classify, x: classify(x.repeat_interleave(5, 0)).view(len(x), 5, -1).sum(1),
    ],
)
def test_randomised_smoothing(votes):
    def smoothed(model, images):
        return votes(lambda x: one_hot(model(x + 0.02 * torch.randn_like(x)).argmax(1), 5).float(), images)

    model, images, labels = linear_problem(count=32)
    assert_matches_the_expert(Around(model, smoothed), model, images, labels, draws=64)


@pytest.mark.parametrize("finish", [lambda labels: labels, torch.Tensor.numpy, torch.Tensor.tolist])
def test_a_function_that_gives_only_labels(finish):
    model, images, labels = linear_problem()
    report = advbench.evaluate(lambda x: finish(model(x).argmax(1)), images, labels, EPS, options=LEAN)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))
    assert "unreliable" not in report.flags


def test_a_statically_quantised_network():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 3 * 3, 4)
    twin, images = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()), torch.rand(64, 3, 8, 8)
    twin.eval()[5].bias.data -= twin(images).mean(0).detach()
    observed = quantization.fuse_modules(twin, [["1", "2"]])
    observed.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    (observed := quantization.prepare(observed))(images)
    int8 = quantization.convert(observed)
    assert_matches_the_expert(int8, twin, images, int8(images).argmax(1))
    gradients = (gradient_of(each, images) for each in (twin, Traced(int8, Readout(4))))
    assert torch.cosine_similarity(*gradients).median() > 0.9


@pytest.mark.parametrize("minds_no_grad", [True, False])
def test_a_defense_that_takes_gradient_steps(minds_no_grad):
    def anti_adversary(model, images):
        own, change = model(images).argmax(1), torch.zeros_like(images, requires_grad=True)
        for _ in range(2):
            with torch.set_grad_enabled(minds_no_grad or torch.is_grad_enabled()):
                cross_entropy(model(images.detach() + change), own, reduction="sum").backward()
            change.data -= 0.02 * change.grad.sign()
        return model(images + change.detach())

    model, images, labels = linear_problem()
    report = advbench.evaluate(Around(model, anti_adversary), images, labels, EPS, options=LEAN)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))
    assert model[1].weight.grad is None


def gradient_of(model, images):
    return torch.autograd.grad(model(point := images.clone().requires_grad_()).diff()[:, 0].sum(), point)[0].flatten(1)


class Lying(torch.autograd.Function):
    forward = staticmethod(lambda _ctx, images: images * 1)
    backward = staticmethod(lambda _ctx, gradient: -gradient)


CUTS = {
    "round": lambda x: (x * 31).round() / 31,
    "in place": lambda x: (x * 31).floor_().div_(31),
    "floor division": lambda x: (x * 255) // 8 / 32,
    "bytes": lambda x: (x * 255).byte().float() / 255,
    "bits": lambda x: ((x * 255).byte() & 0xF8) / 255,
    "table": lambda x: torch.linspace(0, 1, 32)[(x * 31).long()],
    "bucketize": lambda x: torch.bucketize(x, torch.linspace(0, 1, 32)) / 32,
    "less than": lambda x: 1 - sum((x < level).float() for level in torch.linspace(0, 1, 16)) / 16,
    "where": lambda x: torch.where(x > 0.5, 0.6, 0.4),
    "one-hot code": lambda x: 1 - one_hot((x * 15).long(), 16).cumsum(4).float().mean(4),
    "numpy": lambda x: torch.from_numpy(np.round(x.detach().numpy(), 2)),
    "data": lambda x: x.data * 1,
    "filled in": lambda x: torch.zeros(x.shape).index_copy_(0, torch.arange(len(x)), x.detach()),
    "inference mode": torch.inference_mode()(lambda x: x * 1),
    "a lying Function": Lying.apply,
    "TorchScript": torch.jit.trace(lambda x: (x * 31).round() / 31, torch.ones(1)),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_is_mended_whatever_its_name(cut):
    model, images, _ = linear_problem()
    masked = Around(model, lambda model, x: model(CUTS[cut](x).clone()))
    traced = Traced(masked, Readout(5))
    assert torch.equal(traced(images), masked(images))
    assert (gradient_of(traced, images).sign() == gradient_of(model, images).sign()).double().mean() > 0.98
    assert not Discovery(masked, images[:16]).is_plain


def test_an_ordinary_network_is_plain():
    registry = advbench.Registry()
    for name in ("lenet5", "small-resnet", "mlp"):
        network = registry.get("architectures", name).build((3, 28, 28), 10).eval()
        assert Discovery(network, torch.rand(16, 3, 28, 28)).is_plain, name


def service(model):
    """Nothing can look into another thread."""
    worker = ThreadPoolExecutor(1)
    return lambda x: worker.submit(lambda: model(x.detach()).argmax(1).numpy()).result()


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.1)])
def test_labels_alone_come_near_the_closed_form(norm, eps):
    model, images, labels = linear_problem(count=40, classes=2, shape=(1, 8, 8))
    truth = truly_robust(model, images, labels, eps, norm).double().mean()
    report = advbench.evaluate(service(model), images, labels, eps, norm, options=LEAN)
    assert truth <= report.robust_accuracy <= truth + 0.05 < 0.95 and "labels-only" in report.flags


def test_an_undefended_model_behind_labels_falls_and_is_ranked():
    model, images, labels = linear_problem(count=40, shape=(3, 16, 16))
    report = advbench.evaluate(service(model), images, labels, 0.06, options=LEAN)
    assert report.robust_accuracy <= 0.05 and "unreliable" not in report.flags


def test_a_figure_with_no_grip_has_no_rank_until_a_surrogate_gives_one():
    _, images, labels = linear_problem(count=40, shape=(3, 24, 24))
    np.savez("images.npz", images=images.numpy(), labels=labels.numpy())
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from support import linear_problem
        def bare():
            return linear_problem(shape=(3, 24, 24))[0]
        class Hidden(torch.nn.Module):
            model, worker = [bare()], ThreadPoolExecutor(1)
            def forward(self, x):
                return self.worker.submit(lambda: self.model[0](x.detach()).argmax(1).numpy()).result()
    """
    write("nets.py", source)
    words = ("run", "--dataset", "images.npz", "--eps", 0.003, "--set", "fast.budget=0.1", "--model")
    shown = cli(*words, "nets.py:Hidden").stdout
    assert "≤" in shown and "Supply the network itself" in shown
    assert cli(*words, "nets.py:bare").exit_code == cli("publish").exit_code == 0
    bare, hidden = advbench.read_board("leaderboards/images_linf_0.003.csv")
    assert hidden["worst"] > bare["worst"] + 5 and "unreliable" in hidden["flags"]
    markdown, latex = (Path(f"site/tables/images_linf_0.003.{suffix}").read_text("utf-8") for suffix in ("md", "tex"))
    assert "| 1 | bare" in markdown and "| – | Hidden" in markdown and f"≤ {hidden['worst']:.1f}" in markdown
    assert r"$\leq$" in latex and "≤" in Path("site/index.html").read_text("utf-8")
    assert "not ranked" in Path(f"site/rows/{hidden['run']}.html").read_text("utf-8")
    assert [path.stem for path in Path("site/robustbench").rglob("*.json")] == [bare["run"]]
    assert "upper bound" in cli("compare", "bare", "Hidden").stderr

    assert cli(*words, "nets.py:Hidden", "--surrogate", "nets.py:bare").exit_code == 0
    rows = advbench.read_board("leaderboards/images_linf_0.003.csv")
    assert [(row["worst"], "unreliable" in row["flags"]) for row in rows] == [(bare["worst"], False)] * 2


def test_square_averages_over_a_noisy_models_draws():
    model, images, labels = linear_problem(count=20, shape=(1, 8, 8))
    noisy = Around(model, lambda model, x: model(x + 0.03 * torch.randn_like(x)))
    options = {"square.queries": 2500, "square.draws": 3}
    square = advbench.evaluate(noisy, images, labels, 0.02, attacks=["square"], options=options)
    # On a linear model, the corner that is worst for the nearest class.
    logits, weight = model(images).scatter(1, labels[:, None], -torch.inf), model[1].weight.view(5, 1, 8, 8)
    reachable = accuracy(noisy, images + 0.02 * (weight[logits.argmax(1)] - weight[labels]).sign(), labels, 256)
    assert square.robust_accuracy <= reachable + 0.04 < square.clean_accuracy - 0.15


def test_a_model_that_abstains_is_wrong_there():
    model, images, labels = linear_problem()

    def cautious(images):
        top = model(images).topk(2)
        return torch.where(top.values.diff()[:, 0] < -0.5, top.indices[:, 0], -1)

    report = advbench.evaluate(cautious, images, labels, EPS, options=LEAN)
    assert report.clean_accuracy == (cautious(images) == labels).double().mean() < 1
    assert report.robust_accuracy <= truly_robust(model, images, labels, EPS).double().mean()


def test_a_dynamically_quantised_network():
    model, images, _ = linear_problem(count=16)
    int8 = quantization.quantize_dynamic(model)
    labels = torch.cat([int8(image[None]) for image in images]).argmax(1)
    report = advbench.evaluate(int8, images, labels, EPS, options={"fast.budget": 0.1})
    assert report.robust_accuracy <= truly_robust(model, images, labels, EPS).double().mean() + 0.07
    assert "batch-dependent" in report.flags and "unreliable" not in report.flags


def test_one_models_operations_do_not_colour_the_next_ones(monkeypatch):
    monkeypatch.setattr("advbench_plugins.attacks.views.slopes._shapes", {})
    model, images, _ = linear_problem(count=16)
    Discovery(Around(model, lambda model, x: model(x + x * 0 + x * torch.zeros(1))), images)
    assert Discovery(Around(model, lambda model, x: model(x * 2 * torch.ones(1))), images).is_plain
