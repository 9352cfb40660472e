import sys
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from advbench import InputError, Registry
from advbench.runs.model_under_test import ModelSpec, open_model
from support import SHARED, needs_shared, run_rows, threat_of

needs_robustbench = pytest.mark.skipif(
    not any(distributions(name="robustbench")), reason="the robustbench extra is not installed"
)
SOURCE = """\
import advbench
from torch import nn
def net():
    print("building")
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
def sized():
    model = net()
    model.preprocessing = advbench.Preprocessing((28, 28), 0.9)
    return model
def broken():
    return {}["depth"]
def needy(depth): ...
def forgetful(): ...
def leaves():
    raise SystemExit(0)
"""


def opened(spec, weights="", dataset="cifar10", norm="linf", plugins=()):
    return open_model(ModelSpec(spec, str(weights)), dataset, threat_of(norm, 0.03), Registry(plugins))


@pytest.fixture
def package(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_lab").mkdir()
    Path("my_lab/nets.py").write_text(SOURCE)
    yield
    for name in ("my_lab", "my_lab.nets"):
        sys.modules.pop(name, None)


@pytest.mark.usefixtures("package")
def test_a_file_and_a_module_give_the_same_model_and_leave_the_json_clean():
    options = "--dataset", "fashion-mini", "--n", "16", "--attack", "pgd_eot"
    [first], [second] = (run_rows("--model", spec, *options) for spec in ("my_lab.nets:net", "my_lab/nets.py:net"))
    assert (first["parameters"], first["clean"]) == (7850, second["clean"])
    assert opened("my_lab.nets:sized").preprocessing.crop_fraction == 0.9


@pytest.mark.usefixtures("package")
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("my_lab/nets.py:broken", r"KeyError at .*nets\.py, line 11: 'depth'"),
        ("my_lab.nets:needy", "depth.*no arguments"),
        ("my_lab.nets:forgetful", "returned NoneType"),
        ("my_lab.nets:leaves", "SystemExit"),
        ("my_lab.nets:absent", "no function named 'absent'"),
        ("my_lab.absent:net", "Cannot import my_lab.absent"),
    ],
)
def test_a_failing_function_is_explained(spec, message):
    with pytest.raises(InputError, match=message):
        opened(spec)


def test_a_plugins_prefix_is_not_taken_for_a_module():
    Path("hub.py").write_text(
        "import advbench, torch\n@advbench.hookimpl\ndef advbench_loaders():\n"
        "    model = advbench.LoadedModel(torch.nn.Flatten(), 'from the hub', '')\n"
        "    return [advbench.Loader('hub:NAME', lambda spec: spec.startswith('hub:'), lambda *_: model)]"
    )
    assert opened("hub:net", plugins=["hub.py"]).name == "from the hub"


@torch.no_grad()
def test_timm_takes_a_fine_tuned_file_and_matches_its_own_pipeline_on_files_and_arrays():
    theirs = timm.create_model("test_vit.r160_in1k", num_classes=7).eval()
    torch.save({"state_dict": theirs.state_dict()}, "tuned.pt")
    ours = opened("timm:test_vit.r160_in1k", "tuned.pt")
    image = Image.fromarray(np.random.default_rng(0).integers(30, 220, (4, 6, 3), np.uint8)).resize((48, 32))
    truth = theirs(timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(image)[None])
    Path("set/3").mkdir(parents=True)
    image.save("set/3/a.png")
    from_file, _ = Registry().dataset("set").load("test", ours.preprocessing).batch(range(1))
    torch.testing.assert_close(ours.module(from_file), truth)
    as_array = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 255
    assert (ours.module(as_array) - truth).norm() < 0.02 * truth.norm()
    grey = as_array[:, :1]
    torch.testing.assert_close(ours.module(grey), ours.module(grey.repeat(1, 3, 1, 1)))
    with torch.enable_grad():
        assert torch.autograd.grad(ours.module(as_array.requires_grad_())[0, 0], as_array)[0].any()


def test_timm_never_guesses_preprocessing(monkeypatch):
    untrained = next(name for name in timm.list_models("resnet*") if not timm.is_model_pretrained(name))
    with pytest.raises(InputError, match="no published record"):
        opened(f"timm:{untrained}")
    record = {"input_size": [3, 32, 32], "crop_pct": 1.0, "interpolation": "bicubic"}
    monkeypatch.setattr(timm.models, "load_model_config_from_hf", lambda _: (record, "resnet18", {}))
    with pytest.raises(InputError, match="record of its mean, std"):
        opened("timm:hf-hub:someone/net")
    for name in ("resnet81", "resnet18.no_such_tag"):
        with pytest.raises(InputError, match="resnet18"):
            opened(f"timm:{name}")


@needs_shared
@torch.no_grad()
def test_a_published_timm_model_gets_timms_own_logits_on_real_images():
    try:
        theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    ours, folder = opened("timm:resnet18.a1_in1k"), SHARED / "data" / "imagenet-sample"
    images = Registry().dataset(str(folder)).load("test", ours.preprocessing).subset(torch.arange(8))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    truth = theirs(torch.stack([transform(Image.open(folder / name).convert("RGB")) for name in images.names]))
    torch.testing.assert_close(ours.module(images.batch(range(8))[0]), truth)
    assert (truth.argmax(1) == images.labels).sum() >= 5


@pytest.mark.parametrize("found", [None, ModuleType("the older copy that torchattacks installs")])
def test_robustbench_says_how_to_install_it(found, monkeypatch):
    monkeypatch.setitem(sys.modules, "robustbench.utils", found)
    with pytest.raises(InputError, match=r"\.\[robustbench\]"):
        opened("robustbench:Wong2020Fast")


WONG = Path("models/cifar10/Linf/Wong2020Fast.pt")


@pytest.fixture
def zoo(monkeypatch):
    """The real library with no network, a model of its zoo with random weights, and those in its format."""
    from advbench_plugins.loaders.robustbench_model import _library

    library = _library()
    monkeypatch.delenv("ROBUSTBENCH_MODELS", raising=False)
    monkeypatch.setattr(library.gdown, "download", lambda id, output: Path(output).write_text("<html>Quota</html>"))
    model = sys.modules["robustbench.model_zoo.cifar10"].Wong2020FastNet().eval()
    WONG.parent.mkdir(parents=True)
    return library, model, {f"module.{k}": v for k, v in model.state_dict().items() if k not in ("mu", "sigma")}


@needs_robustbench
def test_robustbench_reads_its_usual_folder_or_a_given_file(zoo):
    _, model, weights = zoo
    images = torch.rand(2, 3, 32, 32)
    torch.save({"state_dict": weights}, WONG)
    for norm in ("linf", "l2"):
        assert torch.equal(opened("robustbench:Wong2020Fast", norm=norm).module(images), model(images))
    WONG.rename("mine.pt")
    assert torch.equal(opened("robustbench:Wong2020Fast", "mine.pt").module(images), model(images))
    assert "autoattack" not in sys.modules
    for name, dataset, message in [
        ("Wong2020Fats", "cifar10", "Wong2020Fast"),
        ("Wong2020Fast", "cifar100", "cifar10/"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(f"robustbench:{name}", dataset=dataset)


@needs_robustbench
def test_robustbench_keeps_a_download_only_if_it_is_a_checkpoint(zoo, monkeypatch):
    library, model, weights = zoo
    with pytest.raises(InputError, match=r"Wong2020Fast\.pt.*web page"):
        opened("robustbench:Wong2020Fast")
    assert not list(WONG.parent.iterdir())
    monkeypatch.setattr(library.gdown, "download", lambda id, output: torch.save(weights, output))
    assert torch.equal(opened("robustbench:Wong2020Fast").module.linear.weight, model.linear.weight)
    assert list(WONG.parent.iterdir()) == [WONG]


@needs_robustbench
def test_robustbench_refuses_pickles_and_incomplete_weights(zoo, monkeypatch):
    _, model, weights = zoo
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(model.linear, WONG)
    with pytest.raises(InputError, match="pickle of Python objects"):
        opened("robustbench:Wong2020Fast")
    del weights["module.linear.weight"]
    torch.save(weights, WONG)
    with pytest.raises(InputError, match=r"linear\.weight"):
        opened("robustbench:Wong2020Fast")


@needs_robustbench
def test_robustbenchs_imagenet_preprocessing_is_matched(zoo):
    from advbench_plugins.loaders.robustbench_model import PREPROCESSING

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (271, 333, 3), np.uint8))
    for name, theirs in sys.modules["robustbench.data"].PREPROCESSINGS.items():
        if name:
            assert torch.equal(
                torch.tensor(np.asarray(PREPROCESSING[name](image))).permute(2, 0, 1) / 255, theirs(image)
            )
