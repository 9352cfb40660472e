"""A slip in handing a model over stops the run and is named. A model that is merely bad is scored."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import advbench
from masks import Around
from support import cli, linear_problem, needs_shared, public_images, public_model
from tiny_runs import write


@pytest.mark.parametrize("outputs", [1000, 21_843])
def test_another_label_space(outputs):
    _, images, labels = linear_problem(classes=10)
    with pytest.raises(advbench.InputError, match=f"{outputs:,} outputs.*other classes"):
        advbench.evaluate(linear_problem(classes=outputs, seed=1)[0], images, labels)


@pytest.mark.parametrize("order", [[1, 2, 3, 4, 0], [0, 1, 2, 4, 3]])
def test_another_order_of_classes(order):
    model, images, labels = linear_problem(count=200)
    with pytest.raises(advbench.InputError, match=r"another order it would be right on 100%.*4 → "):
        advbench.evaluate(Around(model, lambda model, x: model(x)[:, order]), images, labels)


@needs_shared
def test_normalisation_left_out():
    whole, (images, labels) = public_model("resnet2b"), public_images("cifar10", 200)
    with pytest.raises(advbench.InputError, match="normalisation seems to be left out"):
        advbench.evaluate(whole[1:], images, labels)


def test_a_model_that_wants_bytes():
    model, images, labels = linear_problem()
    with pytest.raises(advbench.InputError, match="pixels from 0 to 255"):
        advbench.evaluate(Around(model, lambda model, x: model(x / 255)), images, labels)


@pytest.mark.parametrize("seed", range(12))
def test_a_model_that_is_merely_bad_is_scored(seed):
    classes = (2, 5, 10, 100)[seed % 4]
    _, images, labels = linear_problem(count=(8, 64, 300)[seed % 3], classes=classes, seed=seed)
    constant = nn.Sequential(nn.Flatten(), nn.Linear(192, classes))
    for model in (linear_problem(classes=classes, seed=100 + seed)[0], constant):
        assert advbench.evaluate(model, images, labels, 0).clean_accuracy < 0.9


def test_folders_that_torchvision_sorts_as_text():
    for label in range(12):
        Path("set", str(label)).mkdir(parents=True)
        for copy in range(4):
            Image.fromarray(np.full((4, 4), 20 * label + copy, np.uint8)).save(f"set/{label}/{copy}.png")
    source = """
        import torch
        class Net(torch.nn.Module):
            def forward(self, images):
                levels = torch.tensor([20 * int(name) for name in sorted(map(str, range(12)))])
                return -(255 * images.mean((1, 2, 3))[:, None] - levels).square()
    """
    words = ("run", "--model", f"{write('net.py', source)}:Net", "--dataset", "set", "--eps", "1/255")
    result = cli(*words)
    assert result.exit_code == 2 and "classes.txt" in result.stderr and not list(Path().glob("leaderboards/*.csv"))
    assert cli(*words, "--no-clean-check").exit_code == 0
    assert "--no-clean-check" in next(Path().glob("runs/*/suites/*.json")).read_text()
    write("set/classes.txt", "\n".join(sorted(map(str, range(12)))))
    assert "100.0" in cli(*words).stdout
