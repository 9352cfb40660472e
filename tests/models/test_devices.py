"""What goes wrong on a GPU, as far as a CPU can show it."""

import weakref

import pytest
import torch
from torch import nn

import advbench
from advbench.base.hardware import full_precision
from advbench.data.image_set import as_floats
from support import linear_problem, truly_robust

EPS = 0.005


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_a_model_may_use_torchs_older_precision_switches(precision):
    model, images, labels = linear_problem()

    def flagged(points):
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            return model(points)

    torch.set_float32_matmul_precision(precision)
    try:
        report = advbench.evaluate(flagged, images, labels, EPS)
        assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))


def test_the_newer_precision_switch_is_turned_off_and_put_back():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with full_precision(torch.device("cpu")):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


def test_only_recurrent_layers_run_without_cudnn():
    seen = set()

    class Spy(nn.GRU):
        def forward(self, rows):
            seen.add(("recurrent", torch.backends.cudnn.enabled))
            return super().forward(rows)[0]

    class Reader(nn.Sequential):
        def forward(self, images):
            features = self[0](images[:, 0])[:, -1]
            seen.add(("rest", torch.backends.cudnn.enabled))
            return self[1](features)

    model, images = Reader(Spy(8, 4, batch_first=True), nn.Linear(4, 3)), linear_problem(8)[1]
    labels = model(images).argmax(1)
    seen.clear()
    advbench.evaluate(model, images, labels, attacks=["pgd_eot"], clean_check=False)
    assert seen == {("recurrent", False), ("rest", True)} and torch.backends.cudnn.enabled


def test_another_librarys_attack_holds_one_batchs_graph_at_a_time():
    model, images, labels = linear_problem(classes=2)
    held, most = weakref.WeakSet(), []

    def watched(points):
        held.add(squared := points.square())
        most.append(len(held))
        return model(squared.square() ** 0.25)

    @advbench.as_attack
    def one_step(target, points, classes, eps):
        most.clear()
        loss = nn.functional.cross_entropy(target(points.requires_grad_()), classes)
        found = points + eps * torch.autograd.grad(loss, points)[0].sign()
        assert max(most) <= 2
        return found

    report = advbench.evaluate(watched, images, labels, EPS, attacks=[one_step], batch_size=4)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))


def test_grey_levels_have_the_same_bits_on_every_device():
    levels = torch.arange(256, dtype=torch.uint8)
    found = as_floats(levels.to("cuda" if torch.cuda.is_available() else "cpu")).cpu()
    assert torch.equal(found, (levels.double() / 255).float())
