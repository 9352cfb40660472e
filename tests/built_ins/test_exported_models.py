import copy
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

import advbench
from advbench import InputError
from advbench.models.fingerprint import model_digest
from advbench_plugins.loaders.exported import load_exported
from support import linear_problem, threat_of, truly_robust


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.InstanceNorm2d(4))
        self.drop, self.head = nn.Dropout(), nn.Linear(144, 5)
        self.register_buffer("mean", torch.rand(3, 1, 1), persistent=False)
        self.scale = torch.tensor(2.0)

    def forward(self, images):
        with torch.no_grad():
            scale = self.scale + torch.ones(1, device=images.device)
        features = self.drop(self.body(images.sub_(self.mean).float().clamp(max=float("inf")) * scale))
        return {
            "maps": tuple(features.max(1)),
            "logits": self.head(features.view(images.shape[0] * 2, -1).view(-1, 144)),
        }


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def export(model, batch=2, dynamic=None, *, decompose=False, shape=(3, 8, 8)):
    program = torch.export.export(model, (torch.rand(batch, *shape),), dynamic_shapes=dynamic and ({0: dynamic},))
    torch.export.save(program.run_decompositions() if decompose else program, "model.pt2")


def load():
    return load_exported("model.pt2", "", threat_of("linf", 0.1)).module


def rewrite(changes):
    """`changes` maps a member to a function of its bytes."""
    with zipfile.ZipFile("model.pt2") as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("model.pt2", "w") as archive:
        for name in {*members, *changes}:
            archive.writestr(f"model/{name}", changes.get(name, bytes)(members.get(name, b"")))


def edited(change):
    def edit(content):
        change(document := json.loads(content))
        return json.dumps(document)

    return edit


def response(model, images):
    logits = model((point := images.clone().requires_grad_()).clone())
    logits = logits["logits"] if isinstance(logits, dict) else logits
    return logits, torch.autograd.grad(logits.square().sum(), point)[0]


@pytest.mark.parametrize(
    "options",
    [{"batch": 1}, {"batch": 3}, {"batch": 4, "dynamic": torch.export.Dim("n", min=3, max=5)}, {"decompose": True}],
)
def test_logits_and_gradients_are_the_originals_at_any_batch_size(options):
    export(original := Net().eval(), **options)
    model = copy.deepcopy(load()).train().eval()
    for count in (1, 3, 7):
        images = torch.rand(count, 3, 8, 8).contiguous(memory_format=torch.channels_last)
        truth = response(original, images.contiguous())
        torch.testing.assert_close(response(model, images), truth, atol=1e-4, rtol=1e-4)
    assert model.weights.state_dict().keys() == original.state_dict().keys()
    with pytest.raises(InputError, match=r"exported for images of shape \(3, 8, 8\)"):
        model(torch.rand(2, 3, 9, 9))


def test_a_transformer_runs_as_it_did():
    export(original := timm.create_model("test_vit", img_size=32, depth=1).eval(), 1, shape=(3, 32, 32))
    images = torch.rand(3, 3, 32, 32)
    torch.testing.assert_close(response(load(), images), response(original, images), atol=1e-4, rtol=1e-4)


def test_verdicts_are_the_closed_forms():
    original, images, labels = linear_problem(count=24)
    export(original, 1)
    truth = truly_robust(original, images, labels, 0.004).float().mean()
    assert 0 < truth < 1
    assert advbench.evaluate(load(), images, labels, eps=0.004).robust_accuracy == pytest.approx(float(truth))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(3)])
@pytest.mark.parametrize("decompose", [False, True])
def test_an_export_in_training_mode_is_refused(layer, decompose):
    export(nn.Sequential(layer, nn.Flatten()), decompose=decompose)
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        load()


def test_a_model_that_mixes_its_batch_is_refused():
    export(nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), nn.Flatten()).eval())
    with pytest.raises(InputError, match="mixes the images"):
        load()


def test_a_random_model_stays_random_and_the_graph_is_part_of_its_identity():
    digests = set()
    for sigma in (1, 2):
        export(Call(lambda images, sigma=sigma: (images + sigma * torch.randn_like(images)).flatten(1)), 1)
        digests.add(model_digest(model := load()))
        assert float(model(torch.zeros(50, 3, 8, 8)).std(0).mean()) == pytest.approx(sigma, rel=0.05)
    assert len(digests) == 2


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


CODE = "open('ran', 'w')"


def test_code_in_the_parts_that_are_not_needed_never_runs():
    def plant(program):
        program["guards_code"] = [CODE]
        program["graph_module"]["graph"]["tensor_values"]["input"]["sizes"][0]["as_expr"]["expr_str"] = CODE

    export(original := linear_problem()[0], dynamic=torch.export.Dim.AUTO)
    rewrite({"models/model.json": edited(plant), "data/sample_inputs/model.pt": lambda _: pickle.dumps(Touch())})
    images = torch.rand(3, 3, 8, 8)
    torch.testing.assert_close(load()(images), original(images), atol=1e-4, rtol=1e-4)
    assert not Path("ran").exists()


def test_pickled_weights_and_calls_to_anything_but_tensor_operators_are_refused():
    export(linear_problem()[0])
    whole = Path("model.pt2").read_bytes()
    config = edited(lambda config: config["config"]["1.weight"].update(use_pickle=True, path_name="weight_9"))
    rewrite(
        {"data/weights/model_weights_config.json": config, "data/weights/weight_9": lambda _: pickle.dumps(Touch())}
    )
    with pytest.raises(InputError, match="as a pickle"):
        load()
    aten = [f"torch.ops.aten.{name}" for name in ("save.default", "from_file.default", "_print.default", "add.op")]
    for target in ("torch.os.system", "torch.load", "_operator.call", "torch.ops.aten.__class__.__init__", *aten):
        Path("model.pt2").write_bytes(whole)
        change = edited(lambda program, to=target: program["graph_module"]["graph"]["nodes"][0].update(target=to))
        rewrite({"models/model.json": change})
        with pytest.raises(InputError, match="not one of PyTorch's tensor operators"):
            load()
    assert not Path("ran").exists()


@pytest.mark.parametrize("write", [lambda path: path.write_text("<html>"), lambda path: torch.save(Touch(), path), id])
def test_other_files_are_refused(write):
    write(Path("model.pt2"))
    with pytest.raises(InputError, match=r"model\.pt2"):
        load()
