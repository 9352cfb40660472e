import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from advbench import InputError, Preprocessing, Registry, data_folder
from advbench_plugins.datasets import image_files
from support import cli, run_rows

WORDNET = timm.data.ImageNetInfo().label_names()
TENCH, GOLDFISH, TOILET_PAPER = "n01440764", "n01443537", "n15075141"


def put(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or noise(zlib.crc32(str(path).encode()))).save(path, **options)


def noise(seed, height=8, width=8):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def fill(root, classes, count=1):
    for name in classes:
        for index in range(count):
            put(Path(root, name, f"{index}.png"))


def load(path, split="test", preprocessing=None):
    return Registry().dataset(str(path)).load(split, preprocessing)


def labels_of(images):
    return {name.partition("/")[0]: int(label) for name, label in zip(images.names, images.labels, strict=True)}


def everything(images):
    return images.pixels(torch.arange(len(images)))


def test_a_folder_as_people_keep_it():
    grey = Image.new("RGB", (8, 8), (100, 100, 100))
    put("pets/cat/plain.png", grey)
    put("pets/cat/LOUD.JPEG", grey)
    put("pets/cat/grey.png", grey.convert("L"))
    put("pets/cat/trip one/café.PNG", grey.convert("RGBA"))
    put("pets/cat/misnamed.jpg", grey, format="PNG")
    put("pets/dog/print.jpg", grey.convert("CMYK"))
    put("pets/dog/palette.gif", grey.quantize())
    put("pets/dog/deep.png", Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)))
    put("pets/dog/float.tif", Image.fromarray(np.full((8, 8), 100 / 255, np.float32)))
    put("pets/dog/larger.bmp", grey.resize((30, 20)))
    for stray in ("cat/.DS_Store", "cat/._plain.png", "dog/Thumbs.db", "README.md", "cover.png", "annotations/a.xml"):
        Path("pets", stray).parent.mkdir(exist_ok=True)
        Path("pets", stray).write_text("not an image")
    for hidden in (".ipynb_checkpoints", "__MACOSX/cat", "cat/@eaDir"):
        put(f"pets/{hidden}/copy.png")
    Path("pets/dog/loop").symlink_to(Path("pets").absolute())
    images = load("pets")
    assert (len(images), images.classes, labels_of(images)) == (10, 2, {"cat": 0, "dog": 1})
    assert images.shape == (3, 8, 8)
    assert (everything(images).int() - 100).abs().max() <= 1


def test_grey_files_have_one_channel_and_their_exact_pixels():
    put("digits/3/a.png", image := noise(0, 20, 36).convert("L"))
    assert np.array_equal(everything(load("digits")), np.asarray(image)[None, None])


def test_photographs_are_turned_upright_but_imagenet_is_read_as_published():
    exif = Image.Exif()
    exif[0x0112] = 3
    for folder in ("photos/cat", f"subset/{TENCH}"):
        put(f"{folder}/a.png", noise(0), exif=exif)
    assert torch.equal(everything(load("photos")), everything(load("subset")).flip(2, 3))


@pytest.mark.parametrize("damage", [lambda _: b"", lambda _: b"<html>", lambda whole: whole[: len(whole) // 2]])
def test_a_corrupt_image_is_named(damage):
    fill("pets", ["cat", "dog"])
    put(path := Path("pets/dog/broken.jpg"), noise(0, 64, 64))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"broken\.jpg"):
        everything(load("pets"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("width", "height"), [(13_000, 13_000), (10**6, 10**6), (1, 10**6)])
def test_an_image_past_the_limit_is_refused_from_its_header(width, height):
    put(path := Path("pets/cat/huge.png"))
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"huge\.png.*150,000,000 pixels"):
        everything(load("pets"))


@pytest.mark.parametrize("seed", range(12))
def test_resizing_equals_timms(seed):
    random = np.random.default_rng(seed)
    size, fraction = [(24, 24), (16, 28)][seed % 2], float(random.choice([0.875, 0.9, 0.95, 1]))
    interpolation, mode = ["bilinear", "bicubic"][seed // 6], ["center", "center", "squash"][seed % 3]
    # Old releases of timm ignore the interpolation for a size that is not square.
    interpolation = interpolation if size[0] == size[1] else "bilinear"
    put("pets/cat/a.png", image := noise(seed, *random.integers(10, 90, 2)))
    theirs = timm.data.create_transform(
        (3, *size), interpolation=interpolation, crop_pct=fraction, crop_mode=mode, normalize=False
    )
    ours = load("pets", preprocessing=Preprocessing(size, fraction, interpolation, mode))
    assert torch.equal(everything(ours)[0], theirs(image))


def test_labels_are_right_when_only_some_classes_are_present():
    fill("wordnet", [GOLDFISH, TOILET_PAPER])
    Path("wordnet/New folder").mkdir()
    assert labels_of(load("wordnet")) == {GOLDFISH: 1, TOILET_PAPER: 999}
    fill("numbers", ["2", "10", "007"])
    assert labels_of(load("numbers")) == {"2": 2, "10": 10, "007": 7}
    fill("listed", ["cat", "dog"])
    Path("listed/classes.txt").write_bytes(b"\xef\xbb\xbfdog\r\nbird \r\ncat\r\n\r\n")
    assert labels_of(load("listed")) == {"dog": 0, "cat": 2}
    fill("split/train", ["ant", "bee", "cat"])
    fill("split/val", ["cat"])
    assert labels_of(load("split")) == labels_of(load("split/val")) == {"cat": 2}
    fill("kept", ["ant", "cat"])
    Path("kept/bee").mkdir()
    assert labels_of(load("kept")) == {"ant": 0, "cat": 2}


def test_labels_from_the_alphabet_are_not_used_for_a_model_with_other_classes():
    fill("pets", ["cat", "ship"])
    Path("net.py").write_text("from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 10))")
    result = cli("run", "--model", "net.py:net", "--dataset", "pets", "--attack", "pgd_eot")
    assert result.exit_code == 2 and "classes.txt" in result.stderr


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Training", "Validation"), ("seg_train", "seg_test"), ("a/train", "a/val")]
)
def test_splits_are_found(train, test):
    fill(f"set/{train}", ["cat", "dog"], 2)
    fill(f"set/{test}", ["cat", "dog"])
    assert (len(load("set", "train")), len(load("set"))) == (4, 2)


@pytest.mark.parametrize("unlabelled", ["test/a.png", "test/unknown/a.png"])
def test_unlabelled_test_images_are_passed_over(unlabelled):
    fill("set/train", ["cat", "dog"])
    put(f"set/{unlabelled}")
    with pytest.raises(InputError, match="not in class folders"):
        load("set")
    fill("set/val", ["dog"])
    assert labels_of(load("set")) == {"dog": 1}


def test_a_class_may_be_called_train_but_splits_are_not_classes():
    fill("vehicles", ["bus", "train"])
    assert labels_of(load("vehicles")) == {"bus": 0, "train": 1}
    fill("unlabelled", ["train", "test"])
    with pytest.raises(InputError, match="no class folders"):
        load("unlabelled")


def test_the_order_is_shuffled_and_a_copy_elsewhere_is_the_same_set():
    fill("pets", ["ant", "bee", "cat"], 10)
    shutil.copytree("pets", "moved/pets", copy_function=shutil.copyfile)
    images = load("pets")
    assert set(images.labels[:10].tolist()) == {0, 1, 2}
    assert images.digest == load("moved/pets").digest


@pytest.mark.parametrize("is_large", [False, True])
def test_the_digest_notices_an_edit_that_keeps_the_size(is_large, monkeypatch):
    monkeypatch.setattr(image_files, "MOST_FILES_READ_FOR_DIGEST", 0 if is_large else 9)
    put(path := Path("pets/cat/a.bmp"), noise(0))
    os.utime(path, (1, 1))
    before = load("pets").digest
    put(path, noise(1))
    if not is_large:
        os.utime(path, (1, 1))
    assert load("pets").digest != before


def test_training_crops_follow_the_seed():
    for index in range(4):
        put(f"pets/cat/{index}.png", noise(index, 30 + index, 40))
    images, crops = load("pets"), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        crops.append(images.training_pixels(torch.arange(4)))
    assert crops[0].shape == (4, 3, 224, 224)
    assert torch.equal(crops[0], crops[1]) and not torch.equal(crops[0], crops[2])


def test_imagenet100_is_a_list_of_classes_or_a_folder_of_them():
    with pytest.raises(InputError, match="cannot be downloaded"):
        load("imagenet100")
    for split in ("train", "val"):
        fill(data_folder() / "imagenet" / split, WORDNET[::9])
    chosen, folder = WORDNET[::9][5:105], data_folder() / "imagenet100"
    folder.mkdir()
    (folder / "classes.txt").write_text("\n".join(reversed(chosen)))
    truth = {name: label for label, name in enumerate(chosen)}
    assert labels_of(load("imagenet100")) == labels_of(load("imagenet100", "train")) == truth
    assert labels_of(load("imagenet"))[WORDNET[18]] == 18
    (folder / "classes.txt").unlink()
    fill(folder / "val", chosen)
    assert (labels_of(load("imagenet100")), load("imagenet100").classes) == (truth, 100)


def test_a_list_selects_test_images_in_its_order():
    for name in (f"{TENCH}/a.JPEG", f"{TENCH}/b.JPEG", f"{TENCH}/unlisted.JPEG", f"{GOLDFISH}/c.JPEG"):
        put(data_folder() / "imagenet/val" / name)
    Path("ids.txt").write_text(f"{TENCH}/b.JPEG\nc.JPEG\nval\\{TENCH}\\a\n")
    assert load("ids.txt").names == [f"{TENCH}/b.JPEG", f"{GOLDFISH}/c.JPEG", f"{TENCH}/a.JPEG"]
    assert (load("ids.txt").labels.tolist(), Registry().dataset("ids.txt").name) == ([0, 1, 0], "imagenet-ids")
    for text, message in [("a.JPEG\nlost.JPEG", "lost.JPEG"), ("a\na.JPEG", "more than once"), ("\n", "empty")]:
        Path("ids.txt").write_text(text)
        with pytest.raises(InputError, match=message):
            load("ids.txt")
    fill("pets", ["cat", "dog"], 3)
    Path("pets/few.txt").write_text("dog/1.png")
    assert labels_of(load("pets/few.txt")) == {"dog": 1}


def test_a_model_trained_on_a_flat_folder_is_scored_only_on_what_was_held_out():
    fill("pets", ["cat", "dog"], 20)
    divided = Registry().dataset("pets").for_training()
    trained_on, held_out = (set(divided.load(split, None).names) for split in ("train", "test"))
    assert held_out and len(trained_on) + len(held_out) == len(trained_on | held_out) == 40
    [row] = run_rows(
        "--defense", "normal", "--dataset", "pets", "--arch", "mlp", "--epochs", "1", "--attack", "pgd_eot"
    )
    assert (row["n"], row["dataset"]) == (len(held_out), "pets-held-out")
    model = next(Path(os.environ["ADVBENCH_CACHE"]).rglob("model.json")).parent
    shutil.copytree("pets", "renamed")
    for dataset in ([], ["--dataset", "renamed"]):
        assert run_rows("--model", model, *dataset, "--attack", "pgd_eot")[0]["n"] == len(held_out)


def test_a_cut_test_image_is_named_before_any_training():
    for split in ("train", "test"):
        fill(f"pets/{split}", ["cat", "dog"], 30)
    last = Path("pets/test", load("pets").names[-1])
    last.write_bytes(last.read_bytes()[:100])
    result = cli("run", "--defense", "normal", "--dataset", "pets", "--arch", "mlp", "--epochs", "1")
    assert result.exit_code == 2 and str(last) in result.stderr
    assert not list(Path(os.environ["ADVBENCH_CACHE"]).rglob("*.safetensors"))


RAMP = np.arange(64).reshape(8, 8)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("wide.tiff", (4 * RAMP).astype(np.int32)),
        ("twelve-bit.png", (64 * RAMP).astype(np.uint16)),
        ("ink.png", np.dstack([0 * RAMP] * 3 + [4 * RAMP]).astype(np.uint8)),
    ],
)
def test_an_image_that_would_come_out_black_is_refused_by_name(name, pixels):
    Path("set/0").mkdir(parents=True)
    Image.fromarray(pixels).save(f"set/0/{name}")
    with pytest.raises(InputError, match=name):
        Registry().dataset("set").load("test", None).batch(range(1))


def test_a_small_photo_on_its_side_is_not_cropped():
    Path("set/0").mkdir(parents=True)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(pixels := (4 * RAMP[:5]).astype(np.uint8)).save("set/0/turned.png", exif=exif)
    read = Registry().dataset("set").load("test", None).pixels(torch.tensor([0]))
    assert np.array_equal(read[0, 0], np.rot90(pixels, -1))
