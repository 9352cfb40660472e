"""docs/methods.md is true: each plugin is short, runs, and resumes after a kill to the weights of an unbroken run."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import advbench
from advbench.training.checkpoint import UNFINISHED, read_trained
from support import ROOT, cli, require_download, run_rows
from tiny_runs import finish, start, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
PAGE = (ROOT / "docs" / "methods.md").read_text("utf-8")
PLUGINS = {re.match(r"# (\w+)\.py", text)[1]: text for text in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)}
COMMANDS = dict(zip(PLUGINS, re.findall(r"```sh\nadvbench run (.*?)\n```", PAGE), strict=True))


def die_before_the_second_epoch_is_saved():
    def see(event, arguments):
        if event == "os.rename" and UNFINISHED in str(arguments[1]) and Path(arguments[1]).exists():
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(see)


def photos():
    chance = np.random.default_rng(0)
    for split, count in (("train", 2), ("test", 1)):
        for label, name in enumerate(("cat", "dog")):
            (folder := Path("photos", split, name)).mkdir(parents=True)
            for number in range(count):
                pixels = chance.integers(128, size=(8, 8, 3), dtype=np.uint8) + 127 * label
                Image.fromarray(pixels).resize((240, 240)).save(folder / f"{number}.png")


@pytest.mark.parametrize("name", PLUGINS)
def test_a_method_is_short_and_resumes_exactly(name, monkeypatch):
    assert len(PLUGINS[name].splitlines()) < 40
    write(f"{name}.py", PLUGINS[name])
    words = [*shlex.split(COMMANDS[name]), "--epochs", 2, "--device", "cpu"]
    if name != "tune":
        images, labels = advbench.Registry().dataset("fashion-mini").load("train", None).batch(range(264))
        np.savez("few.npz", x_train=images[8:], y_train=labels[8:], x_test=images[:8], y_test=labels[:8])
        words += ["--dataset", "few.npz", "--eps", 0.1]
    if name == "distil":
        advbench.train(advbench.Request("normal", preset="demo", dataset="few.npz", epochs=1, arch="mlp")).paths[
            0
        ].rename("teacher")
    if name == "tune":
        require_download("timm/resnet18.a1_in1k")
        photos()
    whole = cli("train", *words, "--out", "whole")
    assert whole.exit_code == 0, whole.stderr

    monkeypatch.setenv("ADVBENCH_CACHE", "other-cache")
    assert finish(start("train", *words, log="log", before=die_before_the_second_epoch_is_saved)) == -signal.SIGKILL
    resumed = cli("train", *words, "--out", "resumed")
    assert re.findall(r"epoch (\d)/2", resumed.stderr) == ["2"]
    (weights, record), (again, _) = (read_trained(next(Path(out).glob("models/*/"))) for out in ("whole", "resumed"))
    torch.testing.assert_close(again, weights, rtol=0, atol=0)
    assert "carried" not in weights and record["history"][0]["loss"] > 0

    (row,) = run_rows(*words, "--n", 2, "--attack", "pgd_eot", "--set", "pgd_eot.steps=1")
    expected = {"carry_over": "radius", "distil": "divergence"}
    assert list(record["history"][0]["logged"]) == ([expected[name]] if name in expected else [])
    # ResNet-18 less its 1,000-class head has 11,176,512 weights, and LeNet-5 has 61,706.
    assert row["parameters"] == (11_176_512 + 2 * 513 if name == "tune" else 61_706)
    assert cli("verify", row["run"], "--trust").exit_code == 0
