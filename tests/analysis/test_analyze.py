"""`advbench analyze` and its Python calls, end to end."""

import csv
import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

import advbench
from advbench.runs.planning import plan
from advbench_plugins.analyses.drawing import legend
from advbench_plugins.analyses.gaussian_filter import split_errors
from support import QUICK, cli, linear_problem, needs_shared, public_images, public_model, run_rows

CHEAP_ATTACK = ("--attack", "pgd_eot", "--set", "pgd_eot.steps=3")
SMALL_PHASEAT = ("--defense", "phaseat", "--set", "phaseat.frequencies=50")
PLUGIN = """
import advbench

class Brightness(advbench.Analysis):
    name = "brightness"
    label: str = "plain"

    def measure(self, specimen):
        yield {"label": self.label, "mean": float(specimen.images.batch(range(4))[0].mean())}

    def draw(self, table, figure):
        figure.subplots().bar(table["label"], table["mean"])

@advbench.hookimpl
def advbench_analyses():
    return [Brightness]
"""


def analysed(*arguments):
    result = cli("analyze", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return pd.DataFrame(json.loads(result.stdout))


def verdicts_of(model, images, labels, eps, **arguments):
    options = {"sanity.queries": 100}
    summary = advbench.analyze_model("sanity", model, images, labels, eps, options=options, **arguments).summary
    return summary.set_index("check")


def failures(verdicts):
    return set(verdicts.index[verdicts["verdict"] == "FAIL"])


def test_each_model_gets_its_share_in_the_folder_of_its_row(tmp_path):
    rows = run_rows("--defense", "normal,fbf", *QUICK, *CHEAP_ATTACK)
    result = cli("analyze", "spectrum", "--defense", "normal,fbf", *QUICK[:-1], 8)
    assert "body.0" in result.stdout
    (whole,) = tmp_path.glob("analyses/spectrum-*.csv")
    assert set(pd.read_csv(whole)["model"]) == {"normal", "fbf"}
    for row in rows:
        folder = tmp_path / "runs" / row["run"] / "analyses"
        assert set(pd.read_csv(folder / "spectrum.csv")["model"]) == {row["defense"]}
        assert Image.open(folder / "spectrum.png").convert("L").getextrema() == (0, 255)
    assert cli("publish").exit_code == 0
    assert any("spectrum.png" in page.read_text() for page in tmp_path.rglob("*.html"))


def test_convergence_ends_on_the_row_of_the_finished_model():
    options = ("--defense", "fbf", "--preset", "demo", "--epochs", 2, "--n", 64, *CHEAP_ATTACK)
    table, (row,) = analysed("convergence", *options), run_rows(*options)
    assert table["epoch"].tolist() == [1, 2]
    assert table["clean"][0] != table["clean"][1]
    assert table.iloc[-1][["clean", "worst"]].tolist() == pytest.approx([row["clean"], row["worst"]])


def test_frequency_errors_are_those_of_each_epochs_softmax():
    request = advbench.Request(defense="normal", preset="demo", epochs=2, set=("frequency-errors.images=300",))
    table = advbench.analyze("frequency-errors", request).table
    assert table["epoch"].tolist() == [1, 2]
    assert table["e_low"][1] < table["e_low"][0]

    (experiment,) = plan(request)
    images = experiment.held_out.subset(torch.arange(300))
    pixels, labels = images.batch(range(300))
    (row,) = advbench.analyze_model("frequency-errors", experiment.model.module, pixels, labels).table.itertuples()
    outputs = experiment.model.module(pixels).softmax(1).detach()
    (expected,) = split_errors(images, torch.eye(10)[labels], [outputs], row.scale)
    assert (row.e_low, row.e_high) == pytest.approx(expected, rel=1e-3)


def test_a_sweep_has_the_boards_rows():
    options = (*SMALL_PHASEAT, "--set", "phaseat.heads=2,1", *QUICK, *CHEAP_ATTACK, "--eps", "0.02,0.1")
    table, rows = analysed("sweep", *options), run_rows(*options)
    assert table["set:phaseat.heads"].tolist() == ["2", "2", "1", "1"]
    assert table[["run", "worst"]].to_dict("records") == [{"run": row["run"], "worst": row["worst"]} for row in rows]


def test_one_command_gives_the_papers_four_attacks_and_then_the_views():
    table = analysed("adaptive-attacks", *SMALL_PHASEAT, *QUICK, "--set", "adaptive-attacks.steps=3").set_index(
        "attack"
    )
    assert list(table.index[:5]) == ["none", "PGD-3", "PGD-3 + EOT", "PGD-3 + Frequency", "PGD-3 + EOT + Frequency"]
    assert "PGD-3 + EOT on zero_frequency" in table.index[5:]
    assert table["accuracy"].iloc[-1] == table["accuracy"].min() < table["accuracy"]["none"]
    (row,) = run_rows(*SMALL_PHASEAT, *QUICK, *CHEAP_ATTACK)
    assert table["accuracy"]["PGD-3 + EOT"] == pytest.approx(row["pgd_eot"])


def test_a_plugins_analysis_runs_and_its_text_stays_text(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    label = r"=$\nonsense{$"
    table = analysed(
        "brightness", "--plugin", "mine.py", "--defense", "normal", *QUICK, "--set", f"brightness.label={label},b"
    )
    assert table["label"].tolist() == [label, "b"]
    (path,) = tmp_path.glob("runs/*/analyses/brightness.csv")
    assert [row["label"] for row in csv.DictReader(path.read_text().splitlines())] == [f"'{label}", "b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["spectra"], "Did you mean 'spectrum'"),
        (["sweep"], "Nothing is swept"),
        (["sanity", "--eps", "0"], "larger --eps"),
        (["spectrum", "--suite", "fourier"], "takes no --suite"),
        (["spectrum", "--set", "sanity.queries=5"], "no effect"),
        (["frequency-errors", "--set", "frequency-errors.scale=50"], "the identity"),
        (["frequency-errors", "--set", "frequency-errors.delta=0"], "must be positive"),
    ],
)
def test_a_bad_request_is_refused_before_training(tmp_path, arguments, message):
    result = cli("analyze", *arguments, "--defense", "normal", *QUICK)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.glob("cache/*/*"))


def test_a_finished_model_has_no_convergence():
    with pytest.raises(advbench.InputError, match="already trained"):
        advbench.analyze_model("convergence", *linear_problem())


@pytest.mark.parametrize(
    "name", ["spectrum", "fourier-map", "fool-ratio", "frequency-errors", "adaptive-attacks", "sanity"]
)
def test_the_model_and_the_global_state_are_left_alone(tmp_path, name):
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(32, 3)
    model = type(r"_$\odd{$", (nn.Sequential,), {})(*layers).train()
    images, labels = torch.rand(40, 1, 6, 6), torch.arange(40) % 3

    def state():
        tensors = [tensor.tolist() for tensor in (*model.state_dict().values(), images, torch.get_rng_state())]
        flags = [(layer.training, len(layer._forward_pre_hooks)) for layer in model.modules()]
        weights = [(weight.requires_grad, weight.grad) for weight in model.parameters()]
        return tensors, flags, weights, random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    with torch.no_grad():
        findings = advbench.analyze_model(name, model, images, labels, 0.05, options={"sanity.queries": 20})
    assert state() == before
    assert not list(tmp_path.iterdir())
    findings.save("mine")
    assert len(pd.read_csv("mine.csv")) == len(findings.table)
    assert Image.open("mine.png").width > 500


@pytest.mark.parametrize(("eps", "norm"), [(0.03, "linf"), (0.3, "l2")])
def test_sanity_passes_a_linear_model(eps, norm):
    assert not failures(verdicts_of(*linear_problem(), eps, norm=norm))


def test_sanity_says_what_is_wrong_with_rounded_inputs():
    model, images, labels = linear_problem()
    verdicts = verdicts_of(lambda x: model((x * 255).round() / 255), images, labels, 0.05, views={"smooth": model})
    assert failures(verdicts) == {"gradients exist", "one step against many", "radius", "black box", "views"}
    assert "zero on most images" in verdicts["finding"]["gradients exist"]


def test_sanity_sees_a_gradient_that_exists_but_misleads():
    model, images, labels = linear_problem()
    verdicts = verdicts_of(lambda x: model(x + 1e-3 * (1e6 * x).sin()), images, labels, 0.05)
    assert "black box" in failures(verdicts)
    assert verdicts["verdict"]["gradients exist"] == "pass"


def test_sanity_asks_for_more_draws_where_noise_drowns_the_gradient():
    model, images, labels = linear_problem(count=48)

    def noisy_gradient(x):
        return model(x) + 60 * (torch.randn(len(x), 5, 192) @ (x - x.detach()).flatten(1)[..., None])[..., 0]

    assert "EOT draws" in failures(verdicts_of(noisy_gradient, images, labels, 0.04))


@needs_shared
def test_sanity_passes_resnet2b():
    assert not failures(verdicts_of(public_model("resnet2b"), *public_images("cifar10", 64), 2 / 255))


@pytest.mark.parametrize("letters", [3, 30, 45, 80])
def test_a_legend_of_long_names_stays_in_its_figure(letters):
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for seed in range(6):
        axes.plot([0, 1], label=f"{seed} " + ("phaseat.detach_phase=true " * 4)[:letters])
    legend(figure, axes)
    figure.draw_without_rendering()
    box = figure.legends[0].get_window_extent()
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1


def test_appendix_d_recipes_drop_the_rate_where_the_paper_does():
    def rates(recipe, epochs):
        return [recipe.rates((epoch + 0.5) / recipe.epochs)["lr"] for epoch in epochs]

    recipes = {recipe.name: recipe for recipe in advbench.Registry().all("recipes")}
    assert rates(recipes["fourier-lenet"], [9, 10, 49]) == pytest.approx([0.1, 0.01, 1e-5])
    assert rates(recipes["fourier-wrn"], [59, 60, 120, 199]) == pytest.approx([0.1, 0.01, 1e-3, 1e-4])
    assert rates(recipes["fourier-wrn/svhn"], [79, 80, 159]) == pytest.approx([0.01, 1e-3, 1e-4])
    named = {name.partition("/")[2] for name in recipes if name.startswith("fourier-wrn/")}
    assert named <= set(advbench.Registry().entries("datasets"))
