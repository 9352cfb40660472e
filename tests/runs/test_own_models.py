"""A researcher's own checkpoints, loaders, reject class and attack libraries."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import advbench
from advbench.runs.planning import plan
from support import SHARED, cli, linear_problem, needs_shared, require_download, run_rows, truly_robust
from tiny_runs import write

EPS = 0.005
NET = "from torch import nn\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(192, 5))\n"


@pytest.fixture
def problem():
    model, images, labels = linear_problem()
    np.savez("test.npz", images=images.numpy(), labels=labels.numpy())
    return model, images, labels, ("--model", f"{write('net.py', NET)}:net", "--dataset", "test.npz", "--eps", EPS)


def test_normalize_keeps_eps_in_pixels(problem):
    model, images, labels, words = problem
    exact = truly_robust(model, images, labels, EPS)
    model[1].bias.data += 0.5 * model[1].weight.data.sum(1)
    model[1].weight.data *= 0.25
    report = advbench.evaluate(model, images, labels, EPS, normalize=(0.5, 0.25))
    assert torch.equal(report.scores.bool(), exact) and 0 < exact.sum() < len(exact)
    torch.save(model.state_dict(), "net.pt")
    (row,) = run_rows(*words, "--weights", "net.pt", "--normalize", "0.5,0.5,0.5/0.25,0.25,0.25")
    assert row["worst"] == pytest.approx(100 * report.robust_accuracy, abs=1e-3)
    assert cli("verify", row["run"], "--trust").exit_code == 0


def test_a_lightning_checkpoint_loads_and_its_averaged_weights_can_be_chosen(problem):
    model, *_, words = problem
    good, bad = model.state_dict(), {name: -value for name, value in model.state_dict().items()}
    state = {f"model.{name}": value for name, value in bad.items()} | {"criterion.weight": torch.ones(5)}
    state |= {f"ema.module.{name}": value for name, value in good.items()} | {"ema.n_averaged": torch.tensor(3)}
    torch.save({"state_dict": state, "hyper_parameters": {"lr": 0.1}, "epoch": 3}, "last.ckpt")
    words = *words, "--weights", "last.ckpt", "--no-clean-check"
    assert run_rows(*words, "--weights-key", "ema")[0]["clean"] == 100
    assert run_rows(*words, "--weights-key", "model")[0]["clean"] == 0
    result = cli("run", *words, "--weights-key", "swa")
    assert result.exit_code == 2 and "ema" in result.stderr


@pytest.mark.parametrize("source", [lambda data: data, lambda data: DataLoader(data, 7)])
def test_a_loader_or_a_dataset_gives_the_verdicts_of_its_tensors(source):
    model, images, labels = linear_problem()
    report = advbench.evaluate(model, source(TensorDataset(images, labels)), eps=EPS)
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))
    assert torch.equal(model(report.adversarial[:]).argmax(1) == labels, report.scores.bool())
    assert (report.adversarial[:] - images).abs().max() <= EPS + 1e-6


def test_a_refusal_is_no_break_and_no_success():
    model, images, labels = linear_problem(classes=3, count=200)
    with torch.no_grad():
        logits, weight = model(images), model[1].weight
    labels = logits[:, :2].argmax(1)
    report = advbench.evaluate(model, images, labels, EPS, reject_class=2, clean_check=False)
    accepted = logits.argmax(1) == labels
    assert report.clean_accuracy == pytest.approx(accepted.double().mean()) == 1 - report.refused

    # The other class must beat both the label and the refusal: by duality, every mixture of the two.
    shares = torch.linspace(0, 1, 2001)[:, None]
    mixture = shares[..., None] * torch.eye(3)[labels] + (1 - shares[..., None]) * torch.eye(3)[2]
    lead = torch.eye(3)[1 - labels] - mixture
    reach = ((lead * logits).sum(2) + EPS * (lead @ weight).abs().sum(2)).amin(0)
    exact = accepted & (reach <= 0)
    assert (report.scores.bool() != exact).sum() <= 1 and (report.scores.bool() >= exact).all()
    assert report.robust_accuracy > advbench.evaluate(model, images, labels, EPS, clean_check=False).robust_accuracy


def test_accuracy_by_class_is_in_the_report_and_the_tables(problem):
    model, images, labels, words = problem
    exact = truly_robust(model, images, labels, EPS).double()
    by_class = {label: float(exact[labels == label].mean()) for label in labels.unique().tolist()}
    report = advbench.evaluate(model, images, labels, EPS)
    assert report.robust_by_class == pytest.approx(by_class)
    assert report.worst_class_accuracy == pytest.approx(min(by_class.values()))
    torch.save(model.state_dict(), "net.pt")
    assert run_rows(*words, "--weights", "net.pt")[0]["worst_class"] == pytest.approx(
        100 * min(by_class.values()), abs=1e-3
    )


def by_foolbox(model, images, labels, eps):
    import foolbox

    return foolbox.attacks.LinfPGD(rel_stepsize=0.25)(
        foolbox.PyTorchModel(model, (0, 1)), images, labels, epsilons=eps
    )[1]


def by_torchattacks(model, images, labels, eps):
    import torchattacks

    return torchattacks.PGD(model, eps, eps / 4, 20)(images, labels)


@pytest.mark.parametrize("attack", [by_foolbox, by_torchattacks])
def test_another_librarys_attack_is_a_column(attack):
    pytest.importorskip(attack.__name__[3:])
    model, images, labels = linear_problem(classes=2)
    report = advbench.evaluate(model, images, labels, EPS, attacks=[advbench.as_attack(attack)])
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels, EPS))
    assert 0 < report.accuracies[attack.__name__] < 1


@needs_shared
@pytest.mark.parametrize("name", ["microsoft/resnet-50"])
def test_a_transformers_model_has_the_accuracy_of_its_pipeline(name):
    transformers = pytest.importorskip("transformers")
    require_download(name)
    folder = SHARED / "data" / "imagenet-sample"
    (experiment,) = plan(advbench.Request(model=f"hf:{name}", dataset=str(folder), eps="4/255"))
    images, labels = experiment.test_set.batch(range(10))
    with torch.no_grad():
        ours = dict(zip(labels.tolist(), experiment.model.module(images).logits.argmax(1).tolist(), strict=True))
    classify = transformers.pipeline("image-classification", name, device="cpu")
    names = classify.model.config.id2label
    paths = dict(zip(sorted(experiment.test_set.labels.tolist()), sorted(folder.glob("*/*")), strict=True))
    theirs = [classify(Image.open(paths[label]), top_k=1)[0]["label"] for label in sorted(ours)]
    assert [names[ours[label]] for label in sorted(ours)] == theirs
