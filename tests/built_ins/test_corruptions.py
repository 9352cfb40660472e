"""The published archives are too large for a test, so these are small files in their layouts."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import advbench
from advbench_plugins.corruptions import published
from support import cli, run_rows
from tiny_runs import write

NAMES = list(published.ALEXNET_ERRORS)
NET = """
    import torch

    class net(torch.nn.Module):
        def forward(self, images):
            return -(images.mean((1, 2, 3))[:, None] * 255 - 20 * torch.arange(CLASSES).to(images)).square()
"""
SUITE = "--suite", "corruptions", "--model", "net.py:net"


def grey(labels):
    """The net names the class of an image's grey level."""
    return np.broadcast_to(20 * np.asarray(labels, np.uint8).reshape(-1, 1, 1, 1), (len(labels), 32, 32, 3))


@pytest.fixture
def cifar():
    """Corruption k spoils the first k + severity images of each block of 20."""
    write("net.py", NET.replace("CLASSES", "10"))
    labels = np.arange(20) % 10
    Path("data/cifar10").mkdir(parents=True)
    np.savez("data/cifar10/test.npz", images=grey(labels), labels=labels)
    (folder := Path("data/CIFAR-10-C")).mkdir()
    np.save(folder / "labels.npy", np.tile(labels, 5).astype(np.uint8))
    for place, name in enumerate(NAMES):
        shown = [(labels + (np.arange(20) < place + severity)) % 10 for severity in range(1, 6)]
        np.save(folder / f"{name}.npy", grey(np.concatenate(shown)))
    return *SUITE, "--dataset", "cifar10"


def test_the_cifar_layout_gives_each_corruption_and_the_mean(cifar):
    (row,) = run_rows(*cifar)
    assert [row[name] for name in NAMES] == [100 - 5 * (place + 3) for place in range(15)]
    assert (row["n"], row["clean"], row["mean"]) == (20, 100, 50) and "mce" not in row
    assert run_rows(*cifar, "--n", 5)[0]["gaussian_noise"] == 40
    assert "jpeg_compression" in cli("run", *cifar).stdout
    assert cli("verify", "--trust").exit_code == 0
    assert "Mean" in (advbench.publish().folder / "tables" / "cifar10_corruptions.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [("fog", np.zeros((100, 32, 32, 3)), "float64"), ("labels", np.zeros(100), "is not that")],
)
def test_a_wrong_file_is_named(cifar, name, array, cause):
    np.save(f"data/CIFAR-10-C/{name}.npy", array)
    result = cli("run", *cifar)
    assert result.exit_code == 2 and f"{name}.npy" in result.stderr and cause in result.stderr


def test_a_download_is_kept_only_if_it_is_whole(cifar, monkeypatch):
    (archive := Path("mirror/2535967/files/CIFAR-10-C.tar")).parent.mkdir(parents=True)
    with tarfile.open(archive, "w") as packed:
        packed.add(Path("data/CIFAR-10-C").rename("elsewhere"), "CIFAR-10-C")
    monkeypatch.setattr(published, "ZENODO", Path("mirror").resolve().as_uri())
    whole = archive.read_bytes()
    archive.write_bytes(whole[: len(whole) // 2])
    assert "could not be downloaded" in cli("run", *cifar).stderr
    assert [path.name for path in Path("data").iterdir()] == ["cifar10"]
    archive.write_bytes(whole)
    assert run_rows(*cifar)[0]["mean"] == 50


def test_the_imagenet_layout_gives_the_mean_corruption_error():
    write("net.py", NET.replace("CLASSES", "1000"))
    for folder in ("imagenet/val", *(f"ImageNet-C/{name}/{severity}" for name in NAMES for severity in range(1, 6))):
        for label, wordnet in enumerate(("n01440764", "n01443537")):
            (place := Path("data", folder, wordnet)).mkdir(parents=True)
            Image.fromarray(grey([0 if "fog" in folder else label])[0].copy()).save(place / "a.JPEG")
    (row,) = run_rows(*SUITE, "--dataset", "imagenet")
    assert (row["fog"], row["snow"], row["mce"]) == (50, 100, pytest.approx(100 * 0.5 / 0.819324 / 15, abs=1e-3))


def test_other_data_gets_generated_corruptions_that_repeat():
    pytest.importorskip("imagecorruptions")
    write("net.py", NET.replace("CLASSES", "10"))
    np.savez("own.npz", images=grey([3, 5])[:, :28, :28, :1], labels=[3, 5])
    (row,) = run_rows(*SUITE, "--dataset", "own.npz")
    assert row["flags"] == "generated" and row["brightness"] == 0 and row["pixelate"] == row["clean"] == 100
    assert cli("verify", "--trust").exit_code == 0
    images = torch.tensor([60, 100], dtype=torch.uint8).view(2, 1, 1, 1).repeat(1, 1, 28, 28)
    report = advbench.evaluate(advbench.import_file(Path("net.py")).net(), images, [3, 5], suite="corruptions")
    assert 100 * report.robust_accuracy == pytest.approx(row["mean"], abs=1e-3)
