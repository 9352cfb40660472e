"""The Fourier patterns, the map and the suite, against plain loops and a model whose weak frequency is known."""

import cmath
import math
from itertools import product

import pytest
import torch
from torch import nn

import advbench
from advbench_plugins.attacks.fourier import SFA, SSFA, lattice, patterns
from support import linear_problem, run_rows, threat_of


def papers_pattern(row, column, height, width):
    """(1 + i)·exp(iθ) + (1 − i)·exp(−iθ), pixel by pixel."""
    angles = [[2 * math.pi * (row * u / height + column * v / width) for v in range(width)] for u in range(height)]
    values = [[(1 + 1j) * cmath.exp(1j * at) + (1 - 1j) * cmath.exp(-1j * at) for at in line] for line in angles]
    wave = torch.tensor(values, dtype=torch.complex128)
    assert wave.imag.abs().max() < 1e-12
    return wave.real


def tuned_to(frequency, size, count=40):
    """A classifier that a wave of size 0.05 fools at this frequency alone, and images that it gets right."""
    wave = papers_pattern(*frequency, *size).float().flatten()
    layer = nn.Linear(wave.numel(), 2)
    with torch.no_grad():
        layer.weight.copy_(torch.stack([0 * wave, wave * wave.abs().max() / wave.square().sum()]))
        layer.bias.copy_(torch.tensor([0.04, 0]))
    return (
        nn.Sequential(nn.Flatten(), layer).eval(),
        0.49 + 0.02 * torch.rand(count, 1, *size),
        torch.zeros(count).long(),
    )


@pytest.mark.parametrize("size", [(5, 5), (8, 8), (4, 7), (1, 6)])
@pytest.mark.parametrize("threat", [threat_of("linf", 0.1), threat_of("l2", 0.5)], ids=str)
def test_patterns_are_the_papers_at_size_eps(size, threat):
    frequencies = lattice(size, 1024)[0]
    assert frequencies.tolist() == [list(pair) for pair in product(*map(range, size))]
    waves, signed = (patterns(frequencies, (3, *size), threat, signed=sign) for sign in (False, True))
    truth = torch.stack([papers_pattern(*pair, *size) for pair in frequencies.tolist()])[:, None].expand(-1, 3, -1, -1)
    assert torch.allclose(waves.double(), truth * threat.eps / advbench.per_image(threat.size(truth)), atol=1e-6)
    assert torch.equal(signed.sign()[truth.abs() > 1e-9], truth.sign().float()[truth.abs() > 1e-9])
    assert len(signed.abs().unique()) == 1
    assert torch.allclose(threat.size(signed), torch.tensor(threat.eps))


@pytest.mark.parametrize("size", [(224, 224), (20, 360), (300, 2)])
def test_a_lattice_keeps_to_its_limit(size):
    frequencies = lattice(size, 256)[0]
    assert 200 < len(frequencies.unique(dim=0)) == len(frequencies) <= 256


@pytest.mark.parametrize("batch_size", [7, None])
def test_the_map_is_the_plain_loop(batch_size):
    model, images, labels = linear_problem(count=50, shape=(2, 5, 6))
    # Wrong labels, because the fool ratio is about predictions.
    table = advbench.analyze_model("fourier-map", model, images, 0 * labels, 0.3, batch_size=batch_size).table
    assert len(table) == 30
    for row in table.itertuples():
        wave = papers_pattern(row.vertical, row.horizontal, 5, 6).float()
        changed = model((images + 0.3 * wave / wave.abs().max()).clamp(0, 1)).argmax(1) != labels
        assert row.fool_ratio == pytest.approx(100 * changed.double().mean())
    assert table["fool_ratio"].nunique() > 5


def test_a_random_models_own_noise_is_not_a_fooling():
    model, images, labels = linear_problem(shape=(1, 4, 4))
    table = advbench.analyze_model("fourier-map", lambda x: model(x + torch.randn_like(x)), images, labels, 1e-7).table
    assert table["fool_ratio"].max() == table["noise_fool_ratio"].max() == 0


@pytest.mark.parametrize("count", [1, 40])
def test_the_suite_finds_the_one_weak_frequency_and_noise_does_not(count):
    model, images, labels = tuned_to((3, 7), (12, 10), count)
    report = advbench.evaluate(model, images, labels, 0.05, suite="fourier")
    assert (report.clean_accuracy, report.accuracies) == (1, {"sfa": 0, "ssfa": 0, "noise": 1})
    table = advbench.analyze_model("fool-ratio", model, images, labels, 0.05).table.set_index("attack")
    assert table["fool_ratio"].to_dict() == {"noise": 0, "sfa": 100, "ssfa": 100}
    assert table["frequency"]["sfa"] == "(3, -3)"


def oracle_of(model, seen, spare=None):
    def logits(images, *_):
        seen.append(images)
        return model(images).detach()[None]

    return advbench.Oracle(
        2, False, advbench.Goal(), logits, None, None, lambda _count: spare, set(), lambda _fraction: None
    )


def test_the_frequency_is_chosen_on_the_spare_images_alone():
    model, spare, labels = tuned_to((2, 1), (6, 6))
    chosen = SSFA().choose(
        oracle_of(model, seen := [], (spare, labels)), torch.zeros(5, 1, 6, 6), threat_of("linf", 0.05)
    )
    assert chosen.tolist() == [[2, 1]] * 5
    assert min(images.min() for images in seen) > 0.4


def test_without_spare_images_none_helps_to_choose_its_own_frequency(monkeypatch):
    samples = []

    def choose_by_number(_self, _model, images, _threat):
        samples.append(images)
        return torch.tensor([len(samples) - 1, 0])

    monkeypatch.setattr(SFA, "best_frequency", choose_by_number)
    for count in (1, 2, 30):
        images = torch.rand(count, 1, 4, 4).repeat(2, 1, 1, 1)
        for image, (number, _) in zip(images, SFA().choose(oracle_of(None, []), images, None), strict=True):
            assert not (samples[number] == image).flatten(1).all(1).any()


def test_a_large_image_gets_a_bounded_search_that_refines_between_lattice_points():
    size = (96, 96)
    peak = torch.fft.fftfreq(96)[:, None].sub(22 / 96).square() + torch.fft.fftfreq(96).sub(10 / 96).square()

    def model(images):
        energy = (torch.fft.fft2(images[:, 0] - 0.5).abs().square() * (-50 * peak).exp()).sum((1, 2))
        return torch.stack([0 * energy + 1e9, energy], 1).double()

    spare = torch.full((2, 1, *size), 0.5), None
    chosen = SFA(frequencies=64).choose(oracle_of(model, seen := [], spare), spare[0], threat_of("l2", 1))
    assert chosen[0].tolist() in ([22, 10], [74, 86])
    assert sum(map(len, seen)) < 500


@pytest.mark.parametrize(
    ("problem", "threat"),
    [
        ({"classes": 2}, (0.1, "linf")),
        ({"classes": 1000, "shape": (1, 4, 4)}, (0.1, "linf")),
        ({"shape": (1, 20, 36), "count": 6}, (2.0, "l2")),
        ({}, (0, "linf")),
    ],
)
def test_the_suite_takes_odd_problems_at_any_batch_size(problem, threat):
    model, images, labels = linear_problem(**{"count": 20, **problem})
    first, second = (
        advbench.evaluate(model, images, labels, *threat, "fourier", batch_size=size) for size in (37, 256)
    )
    assert first.accuracies == second.accuracies
    assert first.passes == second.passes
    assert first.robust_accuracy == (model(first.adversarial).argmax(1) == labels).double().mean()
    assert (first.robust_accuracy < 1) == (threat[0] > 0)


def test_the_suite_has_a_board(tmp_path):
    limits = ("--set", "sfa.frequencies=4", "--set", "ssfa.frequencies=4")
    (row,) = run_rows(
        "--defense", "normal", "--preset", "demo", "--epochs", 1, "--n", 32, "--suite", "fourier", *limits
    )
    assert row["worst"] <= min(row["sfa"], row["ssfa"], row["noise"]) <= row["clean"]
    assert list(tmp_path.glob("leaderboards/*_fourier.csv"))
