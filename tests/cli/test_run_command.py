"""`run`, `train` and `list` keep the public contract."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import advbench
from advbench.data.npz import write_npz
from advbench.results.run_folder import RunFolder
from advbench.runs.planning import plan
from support import cli, linear_problem, run_rows, truly_robust
from tiny_runs import NUDGED, PLUGIN, TINY, boards, tiny_rows, tiny_run, verdicts, write

FIELDS = "defense options arch parameters recipe dataset norm eps seed n clean worst worst_low worst_high flags passes"
LINEAR = """
    import torch
    from torch import nn
    from support import linear_problem

    def plain():
        return linear_problem()[0]

    class After(nn.Module):
        def __init__(self, before=lambda images: images, after=lambda logits: logits):
            super().__init__()
            self.model, self.before, self.after = plain(), before, after

        def forward(self, images):
            return self.after(self.model(self.before(images)))

    def softmax():
        return After(after=lambda logits: logits.softmax(1))

    def scaled():
        return After(after=lambda logits: 1000 * logits)

    def in_a_tuple():
        return After(after=lambda logits: (logits, None))

    def in_train_mode():
        return nn.Sequential(nn.Dropout(), plain()).train()

    def in_float64():
        return plain().double()

    def short_of_memory():
        def allocate(images):
            if len(images) > 5:
                raise MemoryError
            return images
        return After(before=allocate)

    def two_classes():
        return After(after=lambda logits: logits[:, :2])

    def rounded():
        return After(before=lambda images: (images * 31).round() / 31)

    def noisy():
        return After(before=lambda images: images + 0.002 * torch.randn_like(images))

    def nan_logits():
        return After(before=lambda images: torch.where(images[:, :1, :1, :1] > 0.5, torch.nan, images))

    def nan_gradients():
        return After(before=lambda images: images + (images - images).abs().sqrt())

    def talkative():
        import os
        print("loading")
        os.write(1, b"from a library")
        return plain()
"""


@pytest.fixture
def linear():
    """Options that name a linear model's data, and the exact robust accuracy at a radius."""
    model, images, labels = linear_problem(32)
    write_npz(Path("grey.npz"), (images * 255).round().byte().permute(0, 2, 3, 1).numpy(), labels.numpy())
    images, labels = advbench.read_npz(Path("grey.npz")).batch(range(32))
    write("linear.py", LINEAR)

    def exact(eps, norm="linf"):
        return pytest.approx(100 * truly_robust(model, images, labels, eps, norm).double().mean().item(), abs=1e-3)

    return ("--dataset", "grey.npz"), exact


def test_help_imports_no_torch():
    code = (
        "import sys; from advbench.cli import main\n"
        "for words in [[], *([name] for name in main.commands)]: main([*words, '--help'], standalone_mode=False)\n"
        "assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)"
    )
    assert (
        "--defense" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_the_first_line_names_the_default_preset():
    result = cli("run", "--defense", "normal", "--epochs", 1, "--n", 8, "--device", "cpu", "--attack", "pgd_eot")
    assert result.stderr.startswith("Preset demo (the default on this device); fashion-mini; linf 0.1; on cpu")
    assert "normal" in result.stdout and list(boards()) == ["fashion-mini_linf_0.1_custom.csv"]


def test_a_cluster_with_gpus_takes_the_paper_preset():
    (experiment,) = plan(advbench.Request(defense="fbf"), remote_gpus=True)
    assert (experiment.workspace.preset.name, experiment.dataset.name) == ("paper", "cifar10")


def test_json_has_the_contracts_fields_and_agrees_with_the_board():
    (row,) = tiny_rows("--defense", "noisy", "--n", 20, "--norm", "l2", "--out", "there")
    assert {*FIELDS.split(), "nudge", "train_seconds", "attack_seconds", "run"} <= row.keys()
    assert (row["n"], row["norm"], row["eps"], row["parameters"]) == (20, "l2", 0.3, 37 * 16 + 32 + 17 * 3)
    assert list(boards("there")) == ["blobs_l2_0.3.csv", "blobs_l2_0.3_one.csv"]
    assert float(boards("there")["blobs_l2_0.3_one.csv"][0]["worst"]) == row["worst"]


def test_sweeps_and_seeds_multiply_only_where_they_apply():
    rows = tiny_rows("--defense", "noisy,normal", "--seed", "0,1,01", "--set", "noisy.strength=1,2,2.0", "--n", 8)
    expected = [("noisy", ""), ("noisy", "strength=2"), ("normal", "")]
    assert [(row["defense"], row["options"], row["seed"]) for row in rows] == [
        (*e, s) for e in expected for s in (0, 1)
    ]
    assert len(list(Path("cache").glob("*/model.json"))) == 6


def test_each_key_decides_what_is_reused():
    def work(*arguments):
        chunks = set(Path("runs").glob("*/images/*/*"))
        result = tiny_run("--defense", "noisy", *arguments)
        assert result.exit_code == 0, result.stderr
        return "epoch" in result.stderr, set(Path("runs").glob("*/images/*/*")) != chunks

    assert work() == (True, True)
    stamps = {path: path.stat().st_mtime_ns for path in Path("runs").glob("*/results/*")}
    assert work("--batch-size", 5, "--set", "noisy.strength=1", "--eps", "6/100") == (False, False)
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    for change in (["--set", "nudge.steps=3"], ["--n", 9], ["--eps", 0.02, "--train-eps", 0.06]):
        assert work(*change) == (False, True)
    for change in (["--seed", 1], ["--epochs", 2], ["--set", "recipe.lr=0.1"], ["--eps", 0.02], ["--arch", "mlp"]):
        assert work(*change) == (True, True)


def test_suites_share_results_and_the_overall_board_takes_the_worst():
    (one,) = tiny_rows("--defense", "noisy")
    (two,) = run_rows(*TINY, "--defense", "noisy", "--suite", "two")
    (weak,) = run_rows(*TINY, "--defense", "noisy", "--attack", "borrowed")
    assert one["run"] == two["run"] == weak["run"] and two["first"] == one["nudge"]
    assert len(RunFolder(Path("runs", one["run"])).results()) == 4
    assert float(boards()["blobs_linf_0.06.csv"][0]["worst"]) <= two["worst"] < weak["worst"]


def test_radii_share_one_model_and_keep_the_breaks_of_smaller_ones():
    plugin = write(
        "lazy.py",
        """
        import advbench
        from tiny_plugin import Nudge

        class Lazy(Nudge):
            name = "lazy"

            def __call__(self, target, images, labels, threat, randomness):
                return images if threat.eps > 0.07 else super().__call__(target, images, labels, threat, randomness)

        @advbench.hookimpl
        def advbench_attacks():
            return [Lazy]
        """,
    )
    rows = run_rows(*TINY, "--plugin", plugin, "--defense", "noisy", "--attack", "lazy", "--eps", "0.1,0,0.06")
    assert [row["eps"] for row in rows] == [0, 0.06, 0.1]
    assert rows[0]["clean"] == rows[0]["worst"] > rows[1]["worst"] == rows[2]["worst"]
    assert len(list(Path("cache").glob("*/model.json"))) == 1


def test_a_trained_folder_is_a_model_a_surrogate_and_can_be_wrapped():
    folder = cli("train", *TINY, "--defense", "noisy").stdout.strip()
    (trained,) = tiny_rows("--defense", "noisy")
    brought = ("--plugin", PLUGIN, "--suite", "one", "--model", folder)
    assert run_rows(*brought)[0]["run"] == trained["run"]
    (wrapped,) = run_rows(*brought, "--defense", "flicker", "--set", "flicker.rate=0.1")
    assert (wrapped["defense"], wrapped["options"]) == ("noisy+flicker", "flicker.rate=0.1")
    assert "randomized" in wrapped["flags"]
    (transfer,) = run_rows(*TINY, "--model", folder, "--attack", "borrowed", "--surrogate", folder)
    assert transfer["borrowed"] < transfer["clean"] and folder in transfer["options"]
    assert len(list(Path("cache").glob("*/model.json"))) == 1


def test_a_wrapper_gets_its_look_at_the_training_set():
    plugin = write(
        "blank.py",
        """
        import advbench

        class Blank(advbench.Defense):
            name = "blank"

            def prepare(self, model, training_set):
                model.head.bias.data[0] = 1000 * len(training_set)

        @advbench.hookimpl
        def advbench_defenses():
            return [Blank]
        """,
    )
    assert tiny_rows("--plugin", plugin, "--defense", "blank")[0]["clean"] == pytest.approx(100 / 3, abs=0.01)


def test_a_set_with_no_splits_is_never_scored_on_what_was_trained_on(linear):
    options = ("--plugin", PLUGIN, "--suite", "one", "--eps", 0.01)
    training = (*linear[0], "--defense", "noisy", "--arch", "tiny-net", "--recipe", "tiny")
    (row,) = run_rows(*options, *training)
    assert row["dataset"] == "grey-held-out" and row["n"] < 16
    for data in ((), linear[0]):
        assert run_rows(*options, *data, "--model", Path("runs", row["run"]))[0]["images"] == row["images"]


def test_the_recorded_command_reproduces_the_row_elsewhere(monkeypatch):
    (row,) = tiny_rows("--defense", "noisy", "--set", "noisy.strength=2", "--seed", 3, "--batch-size", 64)
    (suite,) = RunFolder(Path("runs", row["run"])).suites().values()
    monkeypatch.setenv("ADVBENCH_CACHE", "another-cache")
    run_rows(*shlex.split(suite["command"])[2:], "--out", "again", "--device", "cpu")
    assert boards("again") == boards() and verdicts("again") == verdicts()


def test_standard_output_holds_only_json(linear, capfd):
    (row,) = run_rows(*linear[0], "--model", "linear.py:talkative", "--eps", 0)
    assert row["worst"] == row["clean"]
    assert not capfd.readouterr().out


@pytest.mark.parametrize(
    "model", ["plain", "softmax", "scaled", "in_a_tuple", "in_train_mode", "in_float64", "short_of_memory"]
)
def test_awkward_models_get_the_exact_answer(linear, model):
    (row,) = run_rows(*linear[0], "--model", f"linear.py:{model}", "--eps", "2/255")
    assert 0 < row["worst"] < row["clean"] and row["worst"] == linear[1](2 / 255)


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        ("rounded", "masked-gradients"),
        ("noisy", "randomized"),
        ("nan_logits", "nan-logits"),
        ("nan_gradients", "nan-gradients"),
    ],
)
def test_misleading_models_are_flagged_and_not_reported_as_robust(linear, model, flag):
    assert linear[1](0.1) == 0
    (row,) = run_rows(*linear[0], "--model", f"linear.py:{model}", "--eps", 0.1, "--n", 8)
    assert flag in row["flags"].split() and row["worst"] == 0 < row["clean"]
    if model == "nan_logits":
        finite = linear_problem(32)[1][:8, 0, 0, 0] <= 0.5
        assert row["clean"] == 100 * finite.double().mean() < 100


def test_batch_sizes_agree_and_saved_images_rescore_to_the_row(linear):
    model, _, _ = linear_problem()
    for size in (1, 7, 256):
        arguments = ("--model", "linear.py:plain", "--norm", "l2", "--eps", 0.1, "--batch-size", size, "--out", size)
        (row,) = run_rows(*linear[0], *arguments)
        images, labels = advbench.read_npz(Path("grey.npz")).batch(range(32))
        right = model(advbench.adversarial_images(row["run"], images, str(size))).argmax(1) == labels
        assert row["worst"] == 100 * right.double().mean() and row["worst"] == linear[1](0.1, "l2")


def test_labels_beyond_the_models_classes_are_refused(linear):
    result = cli("run", *linear[0], "--model", "linear.py:two_classes", "--eps", 0.01)
    assert result.exit_code == 2 and "only 2 classes" in result.stderr


BAD_REQUESTS = {
    "--defense noisy,phasat": "Did you mean 'phaseat'",
    "--suite fats": "Did you mean 'fast'",
    "--attack nudge,nuge": "Did you mean 'nudge'",
    "--attack nudge@nowhere": "view",
    "--attack frequency": "None of frequency applies",
    "--attack nudge --suite one": "not both",
    "--attack borrowed --surrogate nothing.py:model": "nothing.py",
    "--preset tinny": "Did you mean 'tiny'",
    "--dataset blob": "Did you mean 'blobs'",
    "--dataset nowhere/images": "does not exist",
    "--arch tinynet": "Did you mean 'tiny-net'",
    "--recipe tinny": "Did you mean 'tiny'",
    "--epochs 0": "at least 1 epoch",
    "--norm l3": "Unknown threat",
    "--eps 8": "8/255",
    "--eps 0.01,-1": "negative",
    "--eps 1e999": "eps",
    "--train-eps 8": "8/255",
    "--n 49": "has 48 images",
    "--n 0": "has 48 images",
    "--seed 1.5": "whole numbers",
    "--batch-size 0": "at least 1",
    "--device abacus": "Try cpu",
    "--executor rai": "Did you mean 'ray'",
    "--set noisy.strenght=2": "Did you mean 'strength'",
    "--set nosy.strength=2": "Did you mean 'noisy'",
    "--set recipie.lr=2": "Did you mean 'recipe'",
    "--set noisy.strength=1,much": "'much'",
    "--set noisy.strength=1 --set noisy.strength=2": "twice",
    "--set strength=2": "NAME.option=value",
    "--set noisy.strength": "NAME.option=value",
    "--set pgd_eot.steps=2": "no effect",
    "--set flicker.rate=0.2": "no effect",
    "--set recipe.validation=0,96": "too few",
    "--set recipe.extra=a=b.npz": "a=b.npz",
    "--weights file.pt": "needs a --model",
    "--model timm:resnet18 --epochs 0": "already trained",
    "--plugin nowhere.py": "does not exist",
    "--out a-file/below": "another --out",
}


@pytest.mark.parametrize("words", BAD_REQUESTS)
def test_a_bad_request_is_refused_before_any_training(words):
    write("a-file", "")
    result = cli("run", *TINY, "--defense", "noisy", *words.split(), "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert BAD_REQUESTS[words] in result.stderr
    assert "Traceback" not in result.stderr and "epoch 1/" not in result.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", [("run", *NUDGED), ("train", *TINY)])
def test_an_unwritable_cache_is_refused(command, monkeypatch):
    monkeypatch.setenv("ADVBENCH_CACHE", write("a-file", ""))
    result = cli(*command, "--defense", "noisy")
    assert result.exit_code == 2 and "Set ADVBENCH_CACHE" in result.stderr


def test_run_refuses_torchrun(monkeypatch):
    monkeypatch.setitem(os.environ, "TORCHELASTIC_RUN_ID", "none")
    assert "Train first" in tiny_run("--defense", "noisy").stderr


def test_list_shows_options_and_origins():
    listing = json.loads(cli("list", "--plugin", PLUGIN, "--json").stdout)
    noisy = {"name": "noisy", "description": "Trains on noisy images.", "options": {"strength": 1.0}}
    assert noisy | {"origin": str(PLUGIN.resolve())} in listing["defenses"]
    assert {"fast", "whitebox", "blackbox", "standard", "fourier"} <= {suite["name"] for suite in listing["suites"]}
    assert "strength=1" in cli("list", "defense", "--plugin", PLUGIN).stdout
    assert "Did you mean 'attacks'" in cli("list", "atacks").stderr
