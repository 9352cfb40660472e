"""Two real gloo processes, started by torchrun, beside one plain process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from advbench import InputError
from advbench.plugins.registry import Registry
from advbench.runs.model_under_test import open_trained
from advbench.training import trainer
from support import ROOT, cli
from toy_training import CPU, few_fashion_images, registry, same_weights, toy_training

PLUGIN = ROOT / "tests" / "helpers" / "rank_spies.py"


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, *launcher, "-m", "advbench", "train", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def trained_in(cache, name):
    (folder,) = Path(cache).glob(f"{name}-*")
    return folder


def accuracy(folder):
    images, labels = registry().dataset("fashion-mini").load("test", None).batch(range(1000))
    model = open_trained(folder, Registry((str(PLUGIN),))).module
    return (model(images).argmax(1) == labels).float().mean().item()


def test_two_ranks_train_one_model(monkeypatch):
    options = "--plugin", PLUGIN, "--recipe", "ranks", "--device", "cpu", *few_fashion_images(1024)
    defenses = "spied_phaseat,steady_awp,steady_nuat"
    monkeypatch.setenv("ADVBENCH_CACHE", "together")
    result = torchrun("--defense", f"diverges,{defenses},crashes", *options)
    assert result.returncode != 0
    assert "Error on rank 1: OSError: the disk is gone" in result.stderr
    assert result.stderr.count("steady_awp: epoch 3/3") == 1
    assert not list(Path("together").glob("diverges-*/*.safetensors"))
    monkeypatch.setenv("ADVBENCH_CACHE", "alone")
    assert cli("train", "--defense", defenses, *options, "--out", "elsewhere").exit_code == 0

    for name in defenses.split(","):
        first, second = (load_file(f"{name}-last-{rank}") for rank in (0, 1))
        halves = first.pop("images"), second.pop("images")
        assert torch.equal(torch.stack(halves, 1).flatten(0, 1), load_file(f"{name}-last-alone")["images"])
        assert same_weights(first, second)
        assert json.loads((trained_in("together", name) / "model.json").read_text())["processes"] == 2
        assert trained_in("models", name).name == trained_in("alone", name).name
        together, alone = (accuracy(trained_in(cache, name)) for cache in ("together", "alone"))
        assert alone > 0.35
        assert together == pytest.approx(alone, abs=0.1)

    for name in ("steady_awp", "steady_nuat"):
        together, alone = (load_file(f"{name}-early-{rank}") for rank in (0, "alone"))
        del together["images"], alone["images"]
        torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)


def test_a_batch_that_ranks_cannot_share_evenly_is_refused(monkeypatch):
    monkeypatch.setattr(trainer, "world", lambda: (0, 3))
    with pytest.raises(InputError, match="batch of 16 cannot be shared evenly among 3"):
        trainer.Trainer(toy_training("fbf"), CPU)
