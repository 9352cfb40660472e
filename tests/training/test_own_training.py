"""A researcher's own optimisers, networks, starting weights and experiment files."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import advbench
from advbench.training.checkpoint import read_trained
from support import cli, run_rows
from tiny_runs import PLUGIN, TINY, edit, tiny_rows, tiny_run, write

DEFENSE = """
import os

import torch
from torch.nn.functional import cross_entropy

import advbench

class Mine(advbench.Defense):
    name = "mine"
{}

@advbench.hookimpl
def advbench_defenses():
    return [Mine]
"""
NET = """
from torch import nn

def net(classes=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, classes))

def wide():
    return net(7)
"""


def mine(body):
    return "--plugin", write("mine.py", DEFENSE.format(body)), "--defense", "mine"


def trained(*words):
    result = cli("train", *TINY, *words)
    assert result.exit_code == 0, result.stderr
    return read_trained(Path(result.stdout.strip()))


def test_adamw_by_option_learns_and_records_its_rate():
    words = "--defense", "noisy", "--set", "recipe.optimizer=adamw", "--set", "recipe.lr=0.02", "--epochs", 6
    _, record = trained(*words)
    losses = [epoch["loss"] for epoch in record["history"]]
    assert 0 < losses[-1] < losses[0] / 2 and 0.01 < max(epoch["lr"] for epoch in record["history"]) <= 0.02


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        (
            """
    def step(self, model, batch, update):
        model.__dict__.setdefault("own", torch.optim.AdamW(model.parameters())).zero_grad()
        cross_entropy(model(batch.images), batch.labels).backward()
        model.own.step()""",
            "optimizers",
        ),
        (
            """
    def loss(self, model, batch):
        return torch.ones(96)[batch.index] * cross_entropy(model(batch.images), batch.labels)""",
            "batch.ids",
        ),
    ],
)
def test_slips_that_would_train_wrongly_are_refused(body, remedy):
    result = tiny_run(*mine(body))
    assert result.exit_code == 2 and remedy in result.stderr


def test_ids_name_the_images_of_a_batch():
    body = """
    def prepare(self, model, training_set):
        model.register_buffer("known", training_set.batch(range(len(training_set)))[0], persistent=False)

    def loss(self, model, batch):
        batch.log(error=(model.known[batch.ids] - batch.images).abs(), size=len(batch.ids.unique()))
        return cross_entropy(model(batch.images), batch.labels)"""
    _, record = trained(*mine(body), "--set", "recipe.augment=false")
    assert [epoch["logged"] for epoch in record["history"]] == [{"error": 0, "size": 32}] * 3


def test_a_defense_that_reads_its_environment_trains_again_when_that_changes(monkeypatch):
    body = """
    def loss(self, model, batch):
        return cross_entropy(model(batch.images), batch.labels, label_smoothing=float(os.environ["SMOOTHING"]))"""

    def run(smoothing):
        monkeypatch.setenv("SMOOTHING", smoothing)
        result = tiny_run(*mine(body), "--json")
        return "epoch 1/" in result.stderr, json.loads(result.stdout)[0]["run"]

    first, second = run("0"), run("0.3")
    assert first[0] and second[0] and first[1] != second[1]
    assert run("0") == (False, first[1])


def test_an_own_network_trains_reopens_and_counts_for_reuse():
    words = "--defense", "noisy", "--arch", f"{write('nets.py', NET)}:net"
    (row,) = tiny_rows(*words)
    assert row["parameters"] == 36 * 8 + 8 + 8 * 3 + 3 and row["clean"] > 60
    shutil.rmtree("cache")
    assert "--arch" in cli("verify", row["run"], "--plugin", PLUGIN).output
    assert cli("verify", row["run"], "--plugin", PLUGIN, "--arch", "nets.py:net").exit_code == 0
    edit("nets.py", "Tanh", "ReLU")
    assert "epoch 1/" in tiny_run(*words).stderr


def test_fine_tuning_starts_from_the_file_and_gets_a_new_head():
    words = "--defense", "noisy", "--init", f"{write('nets.py', NET)}:wide", "--weights", "start.safetensors"
    for _ in range(2):
        save_file(start := advbench.import_file(Path("nets.py")).wide().state_dict(), "start.safetensors")
        weights, _ = trained(*words, "--set", "recipe.lr=1e-9")
        first, head = (each for each in weights.values() if each.ndim == 2)
        first, head = sorted((first, head), key=lambda each: -each.numel())
        assert torch.allclose(first, start["1.weight"], atol=1e-6) and head.shape == (3, 8)


def test_tensorboard_gets_each_epoch(monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setenv("ADVBENCH_TENSORBOARD", "logs")
    _, record = trained("--defense", "noisy")
    events = reader.EventAccumulator(str(next(Path("logs").iterdir()))).Reload()
    assert [each.value for each in events.Scalars("loss")] == pytest.approx([e["loss"] for e in record["history"]])


def test_a_rows_page_plots_its_training():
    (row,) = tiny_rows("--defense", "noisy")
    page = (advbench.publish().folder / "rows" / f"{row['run']}.html").read_text("utf-8")
    assert re.search(r"Training.*<svg.*[Ee]poch", page, re.DOTALL)


def test_a_config_file_lists_runs_and_flags_override_it():
    shared = f"plugin = {json.dumps(str(PLUGIN))}\npreset = 'tiny'\nsuite = 'one'\nn = 16\nout = 'results'\n"
    runs = "[[runs]]\ndefense = 'noisy'\nseed = [0, 1]\nset.noisy.strength = 2\n[[runs]]\ndefense = 'normal'\n"
    rows = run_rows("--config", write("paper/experiments.toml", f"\ufeff{shared}{runs}"), "--n", 8)
    described = [(row["defense"], row["options"], row["seed"], row["n"]) for row in rows]
    assert described == [("noisy", "strength=2", 0, 8), ("noisy", "strength=2", 1, 8), ("normal", "", 0, 8)]
    assert Path("paper/results/leaderboards").is_dir()


@pytest.mark.parametrize(
    ("text", "cause"), [("epocs = 3", "epochs"), ("n = 'many'", "whole number"), ("n =", "line 1")]
)
def test_a_bad_config_file_names_the_cause(text, cause):
    result = cli("run", "--config", write("bad.toml", f"{text}\n"))
    assert result.exit_code == 2 and cause in result.stderr and "bad.toml" in result.stderr


def test_a_request_takes_python_values():
    plain = advbench.Request("a,b", seed="0,1", eps="0.5", set=("fast.budget=2",), plugin=("x.py",))
    assert advbench.Request(["a", "b"], seed=range(2), eps=0.5, set="fast.budget=2", plugin=Path("x.py")) == plain
    assert advbench.Request(set={"fast": {"budget": 2}}).set == plain.set
    with pytest.raises(advbench.InputError, match="model must be text"):
        advbench.Request(model=torch.nn.Linear(1, 1))
