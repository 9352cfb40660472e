"""A built-in attack's version is declared, so a change of behaviour must raise it, or old results would be reused.

pinned_verdicts.json holds each version's fingerprint: the margin that the attack leaves on each image of a few fixed
problems. Run this file as a script to add those of new versions. It never changes one that is there.
"""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import advbench
from advbench_plugins.attacks import advbench_attacks
from advbench_plugins.defenses.phaseat.model import PhaseShifted
from masks import MASKS

PINNED = Path(__file__).with_name("pinned_verdicts.json")
SHORT = {"aa_eot.steps": 10, "aa_eot.targets": 2, "square.queries": 200, "labels_only.queries": 300, "fast.budget": 0.3}


def problems(attack):
    """Smooth and in float64, so that no machine's rounding sends a search another way."""
    generator = torch.Generator().manual_seed(0)
    network = advbench.Network(nn.Sequential(nn.Flatten(), nn.Linear(100, 12), nn.Tanh()), (1, 10, 10), 12, 4)
    model = PhaseShifted(network, 2, 3, 1.0) if attack == "frequency" else network
    for weight in model.parameters():
        weight.data = 0.4 * torch.randn(weight.shape, generator=generator, dtype=torch.float64)
    network.mean += 0.5
    images = torch.randint(256, (10, 1, 10, 10), generator=generator) / 256
    model = model.double().eval()
    yield model, images, "linf", 0.02
    yield model, images, "l2", 0.15
    if attack in ("fast", "pgd_eot", "square"):
        yield MASKS["input-noise"](model), images, "linf", 0.02
        yield MASKS["32-levels"](model), images, "linf", 0.02
    if attack in ("fast", "square"):
        yield from ((model, images, norm, eps) for norm, eps in (("l1", 0.5), ("l0", 1), ("patch", 1)))


def fingerprint(attack):
    found = []
    for model, images, norm, eps in problems(attack):

        def logits(points, model=model):
            torch.manual_seed(0)
            return model(points.double()).detach()

        labels, surrogate = logits(images).argmax(1), model if attack.startswith("transfer") else None
        report = advbench.evaluate(
            model, images, labels, eps, norm, attacks=[attack], options=SHORT, surrogate=surrogate, device="cpu"
        )
        margins = advbench.margin(logits(report.adversarial)[None], labels)
        found += [*report.scores.tolist(), *margins.clamp_max(0).tolist()]
        found += [] if report.radii is None else (report.radii / eps).tolist()
    return [round(value, 4) for value in found]


@pytest.mark.parametrize("kind", advbench_attacks(), ids=lambda kind: kind.name)
def test_an_attack_behaves_as_its_version_did(kind):
    pinned = json.loads(PINNED.read_text())
    assert f"{kind.name}={kind.version}" in pinned, "Run this file as a script to pin the new version."
    expected = pytest.approx(pinned[f"{kind.name}={kind.version}"], rel=0.01, abs=0.01)
    assert fingerprint(kind.name) == expected, f"{kind.name} behaves differently. Raise its version."


def test_a_change_of_behaviour_shows(monkeypatch):
    before = fingerprint("fast")
    monkeypatch.setattr("advbench.threats.threat.MOMENTUM", -0.6)
    assert fingerprint("fast") != pytest.approx(before, rel=0.01, abs=0.01)


if __name__ == "__main__":
    kept = json.loads(PINNED.read_text())
    keys = {f"{kind.name}={kind.version}": kind.name for kind in advbench_attacks()}
    lines = [f' "{key}": {json.dumps(kept.get(key) or fingerprint(name))}' for key, name in keys.items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
