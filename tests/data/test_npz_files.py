import io
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision

from advbench import InputError, Registry, data_folder, read_npz

IMAGES = np.random.default_rng(0).integers(0, 256, (60, 6, 8, 3), dtype=np.uint8)
LABELS = np.arange(60) % 3


def saved(name="set.npz", **arrays):
    np.savez(name, **arrays)
    return Registry().dataset(name)


def contents(images):
    return {image.numpy().tobytes() for image in images.pixels(torch.arange(len(images)))}


FORMS = {
    "clean": {"images": IMAGES, "labels": LABELS},
    "channels first": {"images": IMAGES.transpose(0, 3, 1, 2), "labels": LABELS},
    "float64": {"images": IMAGES / 255, "labels": LABELS.astype(float)},
    "float32 first": {"images": IMAGES.transpose(0, 3, 1, 2) / np.float32(255), "labels": LABELS[:, None]},
    "int64": {"x": IMAGES.astype(int), "y": LABELS.astype(np.uint16)},
    "big-endian": {"X": (IMAGES / 255).astype(">f4"), "Y": LABELS.astype(">i4")},
    "fortran, one-hot": {"image": np.asfortranarray(IMAGES), "label": np.eye(3)[LABELS]},
    "unnamed": {"arr_0": IMAGES, "arr_1": LABELS},
    "with objects beside": {"images": IMAGES, "labels": LABELS, "notes": np.array({"a": 1})},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_one(form):
    images = saved(**FORMS[form]).load("test", None)
    assert np.array_equal(images.pixels(torch.arange(60)).permute(0, 2, 3, 1), IMAGES)
    assert images.labels.tolist() == LABELS.tolist()
    assert images.digest == saved("clean.npz", **FORMS["clean"]).load("test", None).digest


@pytest.mark.parametrize("shape", [(5, 20, 36), (5, 20, 36, 1), (5, 1, 20, 36)])
def test_grey_floats_between_the_levels_are_not_rounded(shape):
    values = np.random.default_rng(1).random(shape)
    images, _ = saved(images=values, labels=LABELS[:5]).load("test", None).batch(range(5))
    assert torch.equal(images, torch.tensor(values).float().view(5, 1, 20, 36))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES.astype(float), "labels": LABELS}, r"\[0, 255\].*normalisation"),
        ({"images": IMAGES / 64 - 2, "labels": LABELS}, r"\[-2, .*normalisation"),
        ({"images": IMAGES * np.nan, "labels": LABELS}, "nan"),
        ({"images": IMAGES.astype(np.uint16) * 257, "labels": LABELS}, "65535"),
        ({"images": IMAGES, "labels": LABELS[:9]}, "one class index"),
        ({"images": IMAGES, "labels": LABELS - 1}, "negative"),
        ({"images": IMAGES, "labels": LABELS * 10**9}, "limit"),
        ({"images": IMAGES, "labels": LABELS.astype(str)}, "not an array of numbers"),
        ({"images": IMAGES.reshape(60, -1), "labels": LABELS}, "shape"),
        ({"images": IMAGES[:0], "labels": LABELS[:0]}, "at least one image"),
        ({"images": IMAGES.astype(object), "labels": LABELS}, "numeric arrays"),
        ({"pictures": IMAGES}, "holds pictures"),
    ],
)
def test_bad_arrays_are_refused_with_the_files_name(arrays, message):
    with pytest.raises(InputError, match=f"set.npz.*{message}"):
        saved(**arrays).load("test", None)


def test_a_damaged_file_is_refused_or_read_exactly(tmp_path):
    np.savez_compressed(path := tmp_path / "set.npz", **FORMS["clean"])
    whole, truth, random = path.read_bytes(), read_npz(path).digest, np.random.default_rng(0)
    places = [*range(0, 200, 3), *random.integers(len(whole), size=40), *range(len(whole) - 150, len(whole))]
    for content in [b"", b"<html>", whole[:999], *(whole[:at] + b"\xa7" + whole[at + 1 :] for at in places)]:
        path.write_bytes(content)
        try:
            assert read_npz(path).digest == truth
        except InputError as error:
            assert "set.npz" in str(error)


def test_an_archive_past_the_limit_is_refused_unread(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (2000, 999, 999)})
    with zipfile.ZipFile(path := tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("images.npy", header.getvalue() + bytes(10**6))
        archive.writestr("labels.npy", b"")
        archive.getinfo("images.npy").file_size = 2000 * 999 * 999
    tracemalloc.start()
    with pytest.raises(InputError, match="limit is 1 GiB"):
        read_npz(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


@pytest.mark.parametrize("keys", ["x_train y_train x_test y_test", "train_images train_labels val_images val_labels"])
def test_one_file_can_hold_both_splits(keys):
    dataset = saved(**dict(zip(keys.split(), [IMAGES[:50], LABELS[:50], IMAGES[50:], LABELS[50:]], strict=True)))
    assert (len(dataset.load("train", None)), len(dataset.load("test", None))) == (50, 10)
    assert dataset.for_training() is dataset


def test_a_folder_can_hold_a_file_for_each_split(tmp_path):
    (tmp_path / "pets").mkdir()
    np.savez("pets/train.npz", images=IMAGES[:2], labels=LABELS[:2])
    np.savez("pets/test.npz", images=IMAGES[2:], labels=LABELS[2:])
    dataset = Registry().dataset("pets")
    assert (dataset.name, len(dataset.load("train", None)), dataset.load("train", None).classes) == ("pets", 2, 3)


def test_a_file_sorted_by_class_is_shuffled_with_its_labels():
    images = saved(images=IMAGES, labels=np.arange(60) // 20).load("test", None)
    assert set(images.labels[:15].tolist()) == {0, 1, 2}
    truth = {image.tobytes(): row // 20 for row, image in enumerate(IMAGES)}
    assert [truth[image.permute(1, 2, 0).numpy().tobytes()] for image in images.images] == images.labels.tolist()


def test_no_trained_on_image_is_tested_even_in_a_reordered_copy_with_repeats():
    whole = saved(images=IMAGES[:40], labels=LABELS[:40])
    with pytest.raises(InputError, match="no training split"):
        whole.load("train", None)
    divided = whole.for_training()
    trained, tested = contents(divided.load("train", None)), contents(divided.load("test", None))
    assert tested and len(trained) + len(tested) == len(trained | tested) == 40
    rows = np.random.default_rng(0).integers(60, size=300)
    copy = saved("copy.npz", x=IMAGES[rows] / 255, y=LABELS[rows]).for_model_trained_on(divided.name)
    assert not trained & contents(copy.load("test", None))


@pytest.mark.parametrize(("name", "kind"), [("cifar100", "CIFAR100"), ("svhn", "SVHN")])
def test_a_download_is_cached_in_the_usual_layout_and_a_failure_is_not(name, kind, monkeypatch):
    def offline(*_arguments, **_options):
        raise OSError("no route")

    def svhn(_root, *, split, download):
        return SimpleNamespace(data=IMAGES.transpose(0, 3, 1, 2), labels=LABELS if split == "test" else LABELS[::-1])

    def cifar(_root, *, train, download):
        return SimpleNamespace(data=IMAGES, targets=LABELS[:: -1 if train else 1].tolist())

    dataset, path = Registry().dataset(name), data_folder() / name / "test.npz"
    monkeypatch.setattr(torchvision.datasets, kind, offline)
    with pytest.raises(InputError, match="ADVBENCH_DATA"):
        dataset.load("test", None)
    assert not path.exists()
    monkeypatch.setattr(torchvision.datasets, kind, svhn if name == "svhn" else cifar)
    assert dataset.load("test", None).labels.tolist() == LABELS.tolist()
    assert np.array_equal(np.load(path)["images"], IMAGES)
    monkeypatch.setattr(torchvision.datasets, kind, offline)
    assert dataset.load("test", None).shape == (3, 6, 8)
    assert dataset.load("train", None).labels.tolist() == LABELS[::-1].tolist()


def stacks():
    return np.zeros((6, 4, 4), np.uint8), np.zeros(6, int), np.ones((3, 4, 4), np.uint8), np.ones(3, int)


@pytest.mark.parametrize("word", ["valid", "validation"])
def test_a_held_out_split_is_found_under_its_usual_names(word):
    np.savez("set.npz", **dict(zip(["x_train", "y_train", f"x_{word}", f"y_{word}"], stacks(), strict=True)))
    Path("folder").mkdir()
    np.savez("folder/train.npz", *stacks()[:2]), np.savez(f"folder/{word}.npz", *stacks()[2:])
    assert [len(Registry().dataset(name).load("test", None)) for name in ("set.npz", "folder")] == [3, 3]


@pytest.mark.parametrize(
    "names", ["arr_0 arr_1 arr_2 arr_3", "train_images train_labels images labels", "x_train y_train x_dev y_dev"]
)
def test_training_images_are_never_taken_for_the_test_set(names):
    np.savez("set.npz", **dict(zip(names.split(), stacks(), strict=True)))
    with pytest.raises(InputError, match=names.replace(" ", ", ")):
        Registry().dataset("set.npz")
    Path("folder").mkdir()
    np.savez("folder/train.npz", *stacks()[:2]), np.savez("folder/dev.npz", *stacks()[2:])
    with pytest.raises(InputError, match=r"dev\.npz, train\.npz"):
        Registry().dataset("folder")
