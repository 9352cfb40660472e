import pytest
import torch

import advbench
from support import linear_problem, truly_robust

EPS = 0.01


class NotTheNextClass(advbench.Goal):
    def safe_classes(self, labels):
        return torch.stack([labels, (labels + 1) % 5], 1)


@pytest.mark.parametrize("attack", ["fast", "aa_eot"])
def test_the_search_and_the_judge_follow_the_goal(attack):
    model, images, labels = linear_problem(count=100)
    report = advbench.evaluate(model, images, labels, EPS, attacks=[attack], goal=NotTheNextClass())
    usual, broken = truly_robust(model, images, labels, EPS), report.scores == 0
    assert broken.any() and not (broken & usual).any() and (~broken & ~usual).any()
    assert ((report.predictions - labels) % 5)[broken].min() >= 2
