"""Know a model by what it does. Its code and weights miss a changed config file, variable or library."""

import glob
from collections.abc import Callable
from pathlib import Path

import torch

from advbench.base.digests import digest
from advbench.base.randomness import Randomness
from advbench.base.storage import slug
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.judge import SCORING_DRAWS, SELECTION_DRAWS, Verdicts
from advbench.results.run_folder import CLEAN, RunFolder
from advbench.results.stored_result import StoredResult
from advbench.runs.model_under_test import ModelUnderTest

IMAGES = 32
MARGIN_TOLERANCE = 0.002
"""The share of the logits' range by which another machine's rounding may move a typical margin."""


def behaviour_key(model: ModelUnderTest, out: Path, evaluator: Callable[[], Evaluator]) -> str:
    """The key of the model's code and weights, unless a run under that key holds outputs that it no longer gives."""
    keys: dict[str, bool] = {}
    for path in sorted((out / "runs").glob(f"{glob.escape(slug(model.name))}-*/run.json")):
        record = (run := RunFolder(path.parent)).record
        is_namesake = record.get("code_key", record.get("model_key")) == model.key
        if is_namesake and record["model_key"] not in keys and (same := _reproduces(evaluator(), run)) is not None:
            keys[record["model_key"]] = same
    if known := [key for key, same in keys.items() if same]:
        return known[0]
    return digest(model.key, sorted(keys)) if keys else model.key


def _reproduces(evaluator: Evaluator, run: RunFolder) -> bool | None:
    """Whether the model scores a run's stored clean images as it did then. None if there are none to try."""
    stored = StoredResult(run, CLEAN).read(range(1))
    if stored is None or stored.verdicts.images.shape[1:] != evaluator.test_set.shape:
        return None
    then = Verdicts(*(column[:IMAGES].to(evaluator.device) for column in stored.verdicts))
    labels = torch.tensor(run.record["labels"][: len(then.images)], device=evaluator.device)
    if ("randomized" in stored.flags) != evaluator.target.randomized or labels.max() >= evaluator.target.classes:
        return False
    with evaluator.running():
        now = evaluator.judge.score(then.images, labels, Randomness.for_images(then.images, run.record["seed"]))
    if evaluator.target.randomized:
        share = (now.scores + then.scores) / 2
        variance = 2 * share * (1 - share) / SCORING_DRAWS
        return bool((now.scores - then.scores).square().sum() <= 4 * variance.sum() + 0.1)
    # Beyond the score, `selection` holds the margin as a share of the range.
    moved = ((now.selection - now.scores) - (then.selection - then.scores)).abs() * 4 * SELECTION_DRAWS
    tolerance = max(MARGIN_TOLERANCE, 4 * torch.finfo(evaluator.judge.model.dtype).eps)
    return bool(moved.median() <= tolerance and (now.predictions != then.predictions).sum() <= len(labels) // 32)
