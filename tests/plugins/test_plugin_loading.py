"""A plugin's mistakes are named and contained, and no edit to one brings back an old model or score."""

import json
import shlex
from pathlib import Path

import pytest
from torch import nn

import advbench
from advbench.models.fingerprint import code_digest, model_digest
from advbench.results.run_folder import RunFolder
from support import cli, run_rows
from tiny_runs import TINY, boards, edit, tiny_rows, tiny_run, write

DEFENSE = """
import advbench
from torch.nn.functional import cross_entropy

class Mine(advbench.Defense):
    name = "mine"
    weight: float = 1.0

    def loss(self, model, batch):
        return self.weight * cross_entropy(model(batch.images), batch.labels)

@advbench.hookimpl
def advbench_defenses():
    return [Mine]
"""


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("import advbench", "import no_such_library", "No module named 'no_such_library'"),
        ("import advbench", "import (", "SyntaxError"),
        ("import advbench", "raise SystemExit(3)", "SystemExit"),
        ("@advbench.hookimpl\n", "", "Put @advbench.hookimpl above advbench_defenses"),
        ("advbench_defenses", "advbench_defences", "Did you mean 'advbench_defenses'"),
        ("advbench_defenses()", "advbench_defenses(config)", "config"),
        ("[Mine]", "Mine", "must return a list"),
        ("[Mine]", "[Mine()]", "not an instance"),
        ("[Mine]", "[Mime]", "NameError"),
        ('name = "mine"', "", "needs a name"),
        ('"mine"', '"mine,yours"', "commas"),
        ("float = 1.0", "float", "'weight' of Mine a default"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_nothing_else(old, new, complaint):
    result = cli("list", "defenses", "--json", "--plugin", write("broken.py", DEFENSE.replace(old, new)))
    assert result.exit_code == 0 and "broken.py is skipped" in result.stderr and complaint in result.stderr
    assert "fbf" in [entry["name"] for entry in json.loads(result.stdout)["defenses"]]


def test_a_run_goes_on_without_a_broken_plugin_unless_it_is_needed():
    plugin = write("broken.py", "1 / 0")
    assert tiny_rows("--plugin", plugin, "--defense", "noisy")
    result = tiny_run("--plugin", plugin, "--defense", "mine")
    assert result.exit_code == 2 and "failed to load" in result.stderr


def test_a_clash_names_both_sides():
    result = tiny_run("--plugin", write("clash.py", DEFENSE.replace('"mine"', '"fbf"')), "--defense", "fbf")
    assert result.exit_code == 2 and "advbench_plugins.defenses" in result.stderr and "clash.py" in result.stderr


@pytest.mark.parametrize("name", ["=1+1", "<b>a_b&c|d</b>", "../v1.5 [bold]é", "nudge"])
def test_an_odd_name_works_in_defense_and_set(name):
    plugin = write("odd.py", DEFENSE.replace('"mine"', repr(name)))
    arguments = ("--plugin", plugin, "--defense", name, "--set", f"{name}.weight=0.5", "--set", "nudge.steps=1")
    (row,) = tiny_rows(*arguments)
    assert (row["defense"], row["options"]) == (name, "weight=0.5 nudge.steps=1")
    assert name in tiny_run(*arguments).stdout and name in cli("list", "defenses", "--plugin", plugin).stdout
    (suite,) = RunFolder(Path("runs", row["run"])).suites().values()
    assert run_rows(*shlex.split(suite["command"])[2:])[0]["run"] == row["run"]


@pytest.mark.parametrize(
    ("prelude", "file"),
    [
        ("FACTOR = 1.0", "mine.py"),
        ("from helper import FACTOR", "helper.py"),
        ("from middle import FACTOR", "helper.py"),
        ("from bundle.inner import FACTOR", "bundle/deep.py"),
        ("import importlib\nhelper = importlib.import_module('helper')\nFACTOR = helper.FACTOR", "helper.py"),
    ],
)
def test_an_edit_retrains_and_replaces_the_row(prelude, file):
    for name, text in {
        "mine.py": prelude + DEFENSE.replace("self.weight", "FACTOR"),
        "helper.py": "FACTOR = 1.0",
        "middle.py": "from helper import *",
        "bundle/__init__.py": "",
        "bundle/inner.py": "from .deep import FACTOR",
        "bundle/deep.py": "FACTOR = 1.0",
    }.items():
        write(name, text)
    arguments = ("--plugin", "mine.py", "--defense", "mine")
    (before,) = tiny_rows(*arguments)
    edit(file, "FACTOR = 1.0", "FACTOR = 0.0")
    (after,) = tiny_rows(*arguments)
    assert after["clean"] < 70 < before["clean"]
    assert [row["run"] for row in boards()["blobs_linf_0.06.csv"]] == [after["run"]]
    edit(file, "FACTOR = 0.0", '"""Prose."""\nFACTOR = (1.0)  # as it was')
    assert "already trained" in tiny_run(*arguments).stderr
    assert [row["run"] for row in boards()["blobs_linf_0.06.csv"]] == [before["run"]]


FACTORIES = """
    import advbench
    from torch.nn.functional import cross_entropy
    from tiny_plugin import network

    def scaled_network(shape, classes, scale):
        built = network(shape, classes)
        built.head.weight.data *= scale
        return built

    def weighted(weight):
        class Weighted(advbench.Defense):
            name = "weighted"

            def loss(self, model, batch):
                return weight * cross_entropy(model(batch.images), batch.labels)

        return Weighted
"""
USES_FACTORIES = """
    from functools import partial
    import advbench
    from factories import scaled_network, weighted

    @advbench.hookimpl
    def advbench_defenses():
        return [weighted(0.5)]

    @advbench.hookimpl
    def advbench_architectures():
        return [advbench.Architecture("scaled", partial(scaled_network, scale=0.25))]
"""


@pytest.mark.parametrize("constant", ["0.5", "0.25"])
def test_a_constant_handed_to_a_factory_counts_as_code(constant):
    write("factories.py", FACTORIES)
    arguments = ("--plugin", write("mine.py", USES_FACTORIES), "--defense", "weighted", "--arch", "scaled")
    (before,) = tiny_rows(*arguments)
    edit("mine.py", constant, "2.0")
    assert "epoch 1/3" in tiny_run(*arguments).stderr
    assert boards()["blobs_linf_0.06.csv"][0]["run"] != before["run"]


def test_an_edit_during_a_run_does_not_claim_the_old_codes_work():
    write("helper.py", "FACTOR = 1.0")
    plugin = write("mine.py", "import helper" + DEFENSE)
    old = advbench.Registry([plugin]).get("defenses", "mine")
    edit("helper.py", "1.0", "2.0")
    during = code_digest(old)
    assert during != code_digest(advbench.Registry([plugin]).get("defenses", "mine"))


MODEL = """
    import torch
    from torch import nn
    from shape import LEVELS
    from tiny_plugin import blobs

    class Steps(nn.Module):
        def forward(self, images):
            return (images * LEVELS).round() / LEVELS

    def model():
        images, labels = blobs("train").batch(range(96))
        layer = nn.Linear(36, 3)
        layer.weight.data = torch.stack([images[labels == each].flatten(1).mean(0) for each in range(3)])
        layer.bias.data = -0.5 * layer.weight.data.square().sum(1)
        return nn.Sequential(Steps(), nn.Flatten(), layer)
"""
VIEW = """
    import advbench
    from torch import nn
    from net import Steps

    @advbench.hookimpl
    def advbench_views():
        return [advbench.View("smooth", Steps, lambda steps: nn.Identity())]
"""


def test_editing_a_model_file_or_its_helper_rescores():
    write("net.py", MODEL), write("shape.py", "LEVELS = 64")
    (before,) = tiny_rows("--model", "net.py:model")
    edit("shape.py", "64", ".4")
    (after,) = tiny_rows("--model", "net.py:model", "--no-clean-check")
    edit("net.py", ".round()", "")
    (smooth,) = tiny_rows("--model", "net.py:model")
    assert after["clean"] < 34 < smooth["worst"] < before["worst"]
    assert len(boards()["blobs_linf_0.06.csv"]) == 1


def test_a_view_meets_the_models_own_classes_and_editing_it_attacks_again():
    write("net.py", MODEL), write("shape.py", "LEVELS = 64"), write("critic.py", VIEW)
    arguments = (*TINY, "--plugin", "critic.py", "--model", "net.py:model", "--attack", "nudge@smooth")
    (useful,) = run_rows(*arguments)
    edit("critic.py", "nn.Identity()", "steps")
    (useless,) = run_rows(*arguments)
    assert useless["worst"] == useful["nudge@smooth"] < useless["nudge@smooth"]


def test_two_folders_may_each_have_a_helper_of_one_name():
    modules = []
    for folder, levels in (("a", 64), ("b", 32), ("a", 64)):
        write(f"{folder}/shape.py", f"LEVELS = {levels}")
        modules.append(advbench.import_file(Path(write(f"{folder}/net.py", MODEL))))
    assert [module.LEVELS for module in modules] == [64, 32, 64]
    first, second, third = (code_digest(module.Steps) for module in modules)
    assert first == third != second


@pytest.mark.parametrize(
    "forward",
    ["layer", "lambda images: layer(images)", "layer.forward", "Namespace(layer=layer)", "None"],
    ids=["list", "closure", "method", "settings", "global"],
)
def test_weights_that_a_model_does_not_register_still_count(forward):
    hiding = f"""
        from argparse import Namespace
        from torch import nn

        SHARED = nn.Linear(2, 2)

        class Hiding(nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.hidden = [self, {forward}]
    """
    module, layer = advbench.import_file(Path(write("hiding.py", hiding))), nn.Linear(2, 2)
    before = model_digest(module.Hiding(layer))
    assert model_digest(module.Hiding(layer)) == before
    (module.SHARED if forward == "None" else layer).bias.data += 1
    assert model_digest(module.Hiding(layer)) != before
