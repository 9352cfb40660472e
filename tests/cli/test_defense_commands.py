"""Defenses as a user meets them: on the command line, and on the board."""

import ast
import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import advbench
from advbench import Epoch
from advbench.models.views import build_views
from advbench.runs.planning import plan
from support import cli, linear_problem, run_rows, truly_robust
from toy_training import TRAININGS, defense, few_fashion_images, registry

CHEAP = ("--attack", "pgd_eot", "--n", "8")


@pytest.mark.parametrize("recipe", ["paper", "authors", "quick"])
def test_every_defense_trains_by_each_named_recipe(recipe):
    shortened = "--epochs", 1, "--set", "recipe.validation=4"
    result = cli("train", "--defense", "all", "--recipe", recipe, *shortened, *few_fashion_images(12))
    assert result.exit_code == 0, result.stderr
    models = [json.loads(Path(folder, "model.json").read_text()) for folder in result.stdout.splitlines()]
    assert [model["defense"] for model in models] == TRAININGS
    assert {model["recipe"][0].partition("/")[0] for model in models} == {recipe}
    options = models[TRAININGS.index("pgd_at")]["defense_options"]
    assert options == ({"steps": 7, "step_size": 1.25} if recipe == "paper" else {"steps": 10, "step_size": 0.25})


def test_the_quick_recipe_suits_the_demo():
    (row,) = run_rows(
        "--defense", "nfgsm", "--recipe", "quick", "--preset", "demo", "--epochs", 2, "--attack", "pgd_eot"
    )
    assert row["worst"] > 40


def test_the_row_says_that_extra_images_were_used():
    np.savez("more.npz", images=np.zeros((5, 28, 28), np.uint8), labels=np.arange(5))
    common = "--defense", "fbf", "--epochs", 1, *CHEAP, *few_fashion_images(64)
    (plain,), (mixed,) = run_rows(*common), run_rows(*common, "--set", "recipe.extra=more.npz")
    assert "extra=more.npz" in mixed["recipe"] and "extra-data" in mixed["flags"]
    assert "extra" not in plain["recipe"] + plain["flags"]


def test_catastrophic_overfitting_is_reported_and_on_the_board():
    """FGSM with no random start is the textbook way to bring it about."""
    recipe = "--set", "nfgsm.noise=0", "--set", "recipe.batch_size=32", "--epochs", 5, "--eps", 0.5
    result = cli("run", "--defense", "nfgsm", *recipe, *CHEAP, *few_fashion_images(2048))
    assert "catastrophic overfitting" in result.stderr
    (board,) = Path("leaderboards").glob("*_custom.csv")
    (row,) = csv.DictReader(board.read_text().splitlines())
    assert "catastrophic-overfitting" in row["flags"].split()


@pytest.mark.parametrize(
    ("one_step", "many_steps", "attacked", "flagged"),
    [(0.8, 0.0, True, True), (0.4, 0.0, False, False), (0.55, 0.45, True, False), (0.95, 0.7, True, False)],
)
def test_only_a_collapse_of_adversarial_training_is_catastrophic(one_step, many_steps, attacked, flagged):
    assert Epoch(1, 1, 0.1, 1.0, 0.95, one_step, many_steps, attacked).overfits_catastrophically == flagged


@pytest.mark.parametrize(
    "setting",
    ["pgd_at.steps=0", "awp.gamma=-1", "nuat.ramp=0", "phaseat.heads=0", "bit_depth.bits=9", "input_noise.sigma=-1"],
)
def test_a_bad_option_is_refused_by_name(setting):
    result = cli("run", "--defense", setting.partition(".")[0], "--set", setting, "--preset", "demo")
    assert result.exit_code == 2
    assert setting.partition("=")[0] in result.stderr


def test_bit_depth_rounds_and_its_view_passes_the_gradient_through():
    wrapped = defense("bit_depth", bits=2).wrap(torch.nn.Identity())
    view = build_views(wrapped, registry().all("views"))["straight_through"][0]
    images = torch.tensor([0.0, 0.16, 0.17, 0.49, 0.51, 0.84], requires_grad=True)
    for model, slope in ((wrapped, 0), (view, 1)):
        assert (3 * model(images)).tolist() == pytest.approx([0, 0, 1, 1, 2, 3])
        assert torch.autograd.grad(model(images).sum(), images)[0].tolist() == [slope] * 6


def test_the_view_of_bit_depth_finds_what_the_closed_form_allows():
    """On the grid of 8 bits and at a whole number of levels, rounding protects nothing."""
    model, images, _ = linear_problem()
    images = (255 * images).round() / 255
    labels, wrapped = model(images).argmax(1), defense("bit_depth", bits=8).wrap(model)
    truth = truly_robust(model, images, labels, 2 / 255).float().mean().item()
    assert 0.1 < truth < 0.9
    assert advbench.evaluate(wrapped, images, labels, eps=2 / 255).robust_accuracy == pytest.approx(truth)


def test_input_noise_has_its_sigma_and_its_view_has_none():
    wrapped, grey = defense("input_noise", sigma=0.1).wrap(torch.nn.Identity()), torch.full((100, 1, 10, 10), 0.5)
    assert (wrapped(grey) - grey).std().item() == pytest.approx(0.1, rel=0.05)
    assert wrapped(0 * grey).min() == 0
    assert torch.equal(build_views(wrapped, registry().all("views"))["noiseless"][0](grey), grey)


def test_wrappers_apply_to_a_trained_model():
    data = few_fashion_images(64)
    folder = cli("train", "--defense", "normal", "--epochs", 1, *data).stdout.strip()
    rows = run_rows("--model", folder, "--defense", "bit_depth,input_noise", *CHEAP, *data[:4])
    assert [row["defense"] for row in rows] == ["normal+bit_depth", "normal+input_noise"]
    assert ["randomized" in row["flags"] for row in rows] == [False, True]


def test_the_harness_has_no_branch_for_a_defense():
    files = Path(advbench.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    tests = [part for node in nodes if isinstance(node, ast.Compare | ast.MatchValue) for part in ast.walk(node)]
    words = {part.value for part in tests if isinstance(part, ast.Constant)}
    assert "cuda" in words
    assert not words & {kind.name for kind in registry().all("defenses")}


@pytest.mark.parametrize(("arch", "rate"), [("lenet5", 0.05), ("mlp", 0.05), ("small-cnn", 0.2)])
def test_the_quick_recipes_rate_follows_the_network_on_any_data(arch, rate):
    request = advbench.Request("nfgsm", recipe="quick", arch=arch, dataset="data.npz")
    np.savez("data.npz", x_train=(x := np.zeros((4, 28, 28), np.uint8)), y_train=range(4), x_test=x, y_test=range(4))
    assert plan(request)[0].training.training.recipe.lr == rate


def test_a_masked_model_is_ranked_only_by_a_search_that_handles_masking():
    words = ("--defense", "bit_depth", "--preset", "demo", "--epochs", 1, "--n", 16)
    run_rows(*words, "--attack", "aa_eot", "--set", "aa_eot.steps=2")
    assert not (board := Path("leaderboards/fashion-mini_linf_0.1.csv")).exists()
    (row,) = run_rows(*words)
    assert advbench.read_board(board)[0]["worst"] <= row["worst"]
    advbench.publish()
    assert "data:image/png" in Path(f"site/rows/{row['run']}.html").read_text("utf-8")
