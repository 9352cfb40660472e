"""A threat from one file works with the search, training, the judge and the boards."""

import re

import pytest
import torch

import advbench
from support import ROOT, cli, linear_problem, run_rows
from tiny_runs import TINY, edit, write

EPS = 0.02


@pytest.fixture
def plugin():
    """The manual's own example."""
    return write("top_half.py", re.search(r"(?s)# top_half.py\n(.*?)```", (ROOT / "docs/plugins.md").read_text())[1])


@torch.no_grad()
def truly_robust(model, images, labels):
    weight, logits = model[1].weight.view(-1, *images.shape[1:])[:, :, :4].flatten(1), model(images)
    return (logits.gather(1, labels[:, None]) - logits >= EPS * (weight[labels][:, None] - weight).abs().sum(2)).all(1)


@pytest.mark.parametrize("attack", ["fast", "aa_eot"])
def test_a_full_search_gives_the_closed_form(plugin, attack):
    model, images, labels = linear_problem()
    report = advbench.evaluate(model, images, labels, EPS, "top-half", attacks=[attack], plugins=[plugin])
    assert 0.1 < report.robust_accuracy < 0.9 and report.flags == []
    assert torch.equal(report.scores.bool(), truly_robust(model, images, labels))
    assert torch.equal(report.adversarial[:, :, 4:], images[:, :, 4:])


def test_an_attack_that_cannot_serve_it_leaves_its_column_empty(plugin):
    attacks, options = ["autoattack", "sfa", "noise", "square"], {"square.queries": 300}
    report = advbench.evaluate(*linear_problem(), EPS, "top-half", attacks=attacks, options=options, plugins=[plugin])
    assert [name for name, value in report.accuracies.items() if value is not None] == ["square"]
    assert report.robust_accuracy < 0.9


def test_the_judge_refuses_a_change_to_the_bottom_half(plugin):
    class Everywhere(advbench.Attack):
        name = "everywhere"

        def __call__(self, target, images, labels, threat, randomness):
            return images + threat.eps / 2

    with pytest.raises(advbench.PluginError, match="outside the top-half"):
        advbench.evaluate(*linear_problem(), EPS, "top-half", attacks=[Everywhere()], plugins=[plugin])


def test_it_trains_reaches_a_board_verifies_and_is_watched_for_edits(plugin):
    assert re.search(r"(?s)linf.*l2.*top-half", cli("list", "threats", "--plugin", plugin).stdout)
    words = (*TINY, "--plugin", plugin, "--defense", "pgd_at", "--norm", "top-half", "--eps", 0.1)
    (row,) = run_rows(*words)
    assert 0 < row["worst"] < row["clean"]
    assert advbench.read_board("leaderboards/blobs_top-half_0.1.csv")[0]["run"] == row["run"]
    assert cli("verify", "--trust", "--device", "cpu").exit_code == 0
    assert "already trained" in cli("run", *words).stderr

    edit(plugin, "// 2", "// 6")
    assert "epoch 1/" in cli("run", *words).stderr
    (narrower,) = advbench.read_board("leaderboards/blobs_top-half_0.1.csv")
    assert narrower["run"] != row["run"] and narrower["worst"] > row["worst"]
