"""Results are reused only for a model that still does what it did."""

import shutil
from pathlib import Path

import pytest

from support import cli
from tiny_runs import boards, tiny_rows, tiny_run, write

MODEL = """
    import os

    import torch
    from tiny_plugin import blobs

    class Nearest(torch.nn.Module):
        def forward(self, images):
            known, labels = blobs("train").batch(range(96))
            centres = torch.stack([known[labels == label].mean(0) for label in range(3)]).flatten(1)
            images = images + NOISE * torch.randn_like(images) if NOISE else images
            return -torch.cdist(images.flatten(1) * float(os.environ["GAIN"]), centres).square()
"""


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_change_of_behaviour_outside_the_code_makes_a_new_run(monkeypatch, noise):
    def run(gain, *words):
        monkeypatch.setenv("GAIN", str(gain))
        return tiny_rows("--model", "net.py:Nearest", "--no-clean-check", *words)[0]

    write("net.py", MODEL.replace("NOISE", str(noise)))
    good, bad = run(1), run(-1)
    assert bad["clean"] < 50 < good["clean"] and bad["run"] != good["run"]
    assert [row["run"] for row in boards()["blobs_linf_0.06.csv"]] == [bad["run"]]
    assert run(-1) == bad
    assert cli("verify", bad["run"], "--trust", "--device", "cpu").exit_code == 0
    assert run(-1, "--seed", 1)["model_key"] == bad["model_key"]
    assert run(1)["run"] == good["run"]


def test_a_deleted_cache_is_refilled_from_the_run():
    before = tiny_rows("--defense", "noisy")
    shutil.rmtree(Path("cache"))
    assert "epoch" not in tiny_run("--defense", "noisy").stderr
    assert tiny_rows("--defense", "noisy") == before
