"""What many tests need: the command, a model with a closed-form answer, and the real data if it is at hand."""

import json
import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import advbench
from advbench.cli import main
from advbench_plugins.threats import L2, Linf

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("ADVBENCH_SHARED", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public checkpoints and real data are not here")

QUICK = ("--preset", "demo", "--epochs", "1", "--n", "32")
"""Options that train in about a second."""


def cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def run_rows(*arguments):
    result = cli("run", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def linear_problem(count=64, classes=5, shape=(3, 8, 8), seed=0):
    """A linear classifier, and mid-grey images that it gets right, so that [0, 1] never cuts a small ball."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.Linear(torch.Size(shape).numel(), classes)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator))
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
        model = nn.Sequential(nn.Flatten(), layer).eval()
        images = 0.25 + 0.5 * torch.rand(count, *shape, generator=generator)
        return model, images, model(images).argmax(1)


@torch.no_grad()
def truly_robust(model, images, labels, eps, norm="linf"):
    """The exact verdicts for `linear_problem`: the margin must exceed eps times the dual norm, for every class."""
    weight, logits = model[1].weight, model(images)
    reach = eps * (weight[labels][:, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
    return (logits.gather(1, labels[:, None]) - logits >= reach).all(1)


def public_model(name):
    return getattr(advbench.import_file(SHARED / "models" / "zoo.py"), name)()


def public_images(dataset, count):
    return advbench.read_npz(SHARED / "data" / dataset / "test.npz").batch(range(count))


def threat_of(norm, eps):
    """Unlike a user's radius, this one is not checked."""
    return {"linf": Linf, "l2": L2}[norm](eps)


def require_download(repository):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")
