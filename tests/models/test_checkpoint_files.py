import argparse
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from advbench import InputError, load_weights
from support import cli

FILE = Path("weights.pt")


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))


def prefixed(weights, prefix):
    return {prefix + key: value for key, value in weights.items()}


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


NOTES = {"epoch": 3, "best": np.float64(0.5), "curve": np.ones(2), "args": argparse.Namespace(out=Path("runs"))}
FORMS = {
    "plain": lambda weights: torch.save(weights, FILE),
    "before torch 1.6": lambda weights: torch.save(
        {"net": weights, **NOTES}, FILE, _use_new_zipfile_serialization=False
    ),
    "safetensors": lambda weights: save_file(prefixed(weights, "module."), FILE),
    "compiled": lambda weights: torch.save({"model": prefixed(weights, "module._orig_mod.")}, FILE),
    "with notes": lambda weights: torch.save({"state_dict": prefixed(weights, "module."), **NOTES}, FILE),
    "lightning": lambda weights: torch.save({"state_dict": prefixed(weights, "model.")}, FILE),
    "own key": lambda weights: torch.save({"student": weights, "optimizer": {"state": {}}}, FILE),
    "with an average": lambda weights: torch.save({"ema": network().state_dict(), "model": weights}, FILE),
    "no batch counts": lambda weights: torch.save({k: v for k, v in weights.items() if "tracked" not in k}, FILE),
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_load_however_they_were_saved(form):
    truth, model = network().state_dict(), network()
    FORMS[form](truth)
    load_weights(model, FILE)
    torch.testing.assert_close(model.state_dict(), truth)


def test_only_whole_wrapper_names_are_ignored_on_either_side():
    def named(*names):
        return nn.ModuleDict({names[0]: named(*names[1:])}) if names else nn.Linear(2, 2)

    saved, model = named("se_module", "_orig_mod"), named("module", "se_module")
    torch.save(saved.state_dict(), FILE)
    load_weights(model, FILE)
    assert torch.equal(model.module.se_module.weight, saved.se_module._orig_mod.weight)


def test_tied_weights_need_be_stored_once():
    saved, model = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(saved, str(FILE))
    load_weights(model, FILE)
    assert torch.equal(model[1].weight, saved[1].weight)


def test_missing_extra_and_misshapen_keys_are_listed():
    weights = network().state_dict()
    torch.save({**weights, "0.bias": torch.ones(7)}, FILE)
    with pytest.raises(InputError, match=r"weights\.pt.*0\.bias.*\[7\]"):
        load_weights(network(), FILE)
    weights["spare"] = weights.pop("1.running_var")
    torch.save(weights, FILE)
    with pytest.raises(InputError, match=r"Missing keys: 1\.running_var\. Extra keys: spare"):
        load_weights(network(), FILE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: FILE.write_text("\n<!DOCTYPE html><title>Quota exceeded</title>"), "web page"),
        (lambda: FILE.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda: FILE.write_bytes(pickle.dumps(Touch(), 2)), "pickle of Python objects"),
        (lambda: FILE.write_bytes(pickle.dumps(Touch(), 5)), "not a checkpoint"),
        (lambda: torch.save({"state_dict": network().state_dict(), "x": Touch()}, FILE), "pickle of Python objects"),
        (lambda: torch.save(network(), FILE), "state_dict"),
        (lambda: torch.jit.script(network()).save(FILE), "TorchScript"),
        (lambda: torch.save(torch.ones(3), FILE), "no state dict"),
        (lambda: torch.save({"best": network().state_dict(), "last": network().state_dict()}, FILE), "best, last"),
        (lambda: None, "not a file"),
    ],
)
def test_other_files_are_refused_and_nothing_runs(write, message, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    write()
    with pytest.raises(InputError, match=rf"weights\.pt.*{message}"):
        load_weights(network(), FILE)
    assert not Path("ran").exists()


@pytest.mark.parametrize("form", ["plain", "before torch 1.6", "safetensors"])
def test_a_file_cut_anywhere_is_refused(form):
    FORMS[form](network().state_dict())
    whole = FILE.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        FILE.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"weights\.pt"):
            load_weights(network(), FILE)


def test_a_checkpoint_that_would_expand_past_the_limit_is_refused():
    torch.save(network().state_dict(), FILE)
    with zipfile.ZipFile(FILE, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("weights/data/9", b"")
        archive.getinfo("weights/data/9").file_size = 2**40
    with pytest.raises(InputError, match="would expand"):
        load_weights(network(), FILE)


def test_the_command_names_a_bad_checkpoint():
    Path("net.py").write_text("from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))")
    FILE.write_text("<html></html>")
    result = cli("run", "--model", "net.py:net", "--weights", FILE, "--dataset", "fashion-mini")
    assert result.exit_code == 2 and "weights.pt is a web page" in result.stderr
