"""Know a model by its weights and by what it does. Code misses a changed config file, and sees a change in any edit."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from advbench.base.digests import digest
from advbench.base.errors import InputError
from advbench.base.randomness import Randomness
from advbench.evaluation.chunks import chunks_of
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.judge import SCORING_DRAWS, Verdicts
from advbench.leaderboard.row_cache import runs_with_weights
from advbench.results.run_folder import CLEAN, RunFolder
from advbench.results.run_records import Result, RunRecords, is_random, same_images
from advbench.results.stored_images import whole_images
from advbench.results.stored_result import StoredResult
from advbench.runs.model_under_test import ModelUnderTest

SAMPLED_IMAGES, SAMPLED_RESULTS = 32, 2
MARGIN_TOLERANCE = 0.002
"""The share of the logits' range by which another machine's rounding may move a margin."""


def image_keys(images: Tensor) -> str:
    """Eight digits for each image, by which runs on different numbers of images find those that they share."""
    return Randomness.for_images(images, 0).keys.cpu().numpy().astype(">i4").tobytes().hex()


def code_key_of(run: RunFolder) -> str:
    return str(run.record.get("code_key", run.record["model_key"]))


class Behaviour(NamedTuple):
    """`key` goes into the names of a model's runs. `shared` is the same for all its keys, such as a merged run's."""

    key: str
    shared: str


def behaviour_of(
    model: ModelUnderTest, out: Path, goal: Mapping[str, Any], evaluator: Callable[[], Evaluator]
) -> Behaviour:
    """That of earlier runs whose outputs the model still gives, or else a new one."""
    groups: dict[str, list[RunFolder]] = {}
    for run in sorted(runs_with_weights(out, model.weights), key=lambda each: code_key_of(each) != model.key):
        if run.record.get("goal", {}) == goal:
            groups.setdefault(run.record["model_key"], []).append(run)
    same_code = [key for key, runs in groups.items() if code_key_of(runs[0]) == model.key]
    same = [key for key, runs in groups.items() if _Check(evaluator(), model.key, key in same_code).passes(runs)]
    if not same:
        key = digest(model.key, sorted(same_code), *filter(None, [goal])) if same_code or goal else model.key
        return Behaviour(key, key)
    shared = min(groups[key][0].shared_model_key for key in same)
    for run in (run for key in same for run in groups[key] if run.shared_model_key != shared):
        run.add_provenance(model=shared)
    return Behaviour(same[0], shared)


class _Check:
    """What this very code produced is sampled. What other code produced is scored again in full, once."""

    def __init__(self, evaluator: Evaluator, code: str, is_same_code: bool) -> None:
        self.evaluator, self.judge, self.code, self.is_same_code = evaluator, evaluator.judge, code, is_same_code
        self.compared = False

    def passes(self, runs: Sequence[RunFolder]) -> bool:
        evaluator, work = self.evaluator, digest(self.code, self.evaluator.test_set.digest)
        try:
            with evaluator.running():
                self.replays = self.judge.replays(evaluator.host.images[:1])
                # Chance would hide a small change in a model whose draws cannot be replayed.
                if not (self.replays or self.is_same_code) or not all(map(self._gives_clean_outputs, runs[:2])):
                    return False
                records = [RunRecords.of(run) for run in runs]
                results = [(own, result) for own in records for result in (own.clean, *own.attacks.values())]
                sampled = 0
                for own, result in sorted(results, key=lambda pair: pair[1]["created"], reverse=True):
                    mark = own.run.mark(digest(work, result["name"]))
                    if result.get("code_key", code_key_of(own.run)) != self.code and not mark.exists():
                        if not self._holds(own, result, None):
                            return False
                        mark.parent.mkdir(exist_ok=True)
                        mark.touch()
                    elif (sampled := sampled + 1) <= SAMPLED_RESULTS and not self._holds(own, result, SAMPLED_IMAGES):
                        return False
        except InputError:
            # Stored images are missing or damaged, so only the code is left to go by.
            return self.is_same_code
        return self.compared or self.is_same_code

    def _gives_clean_outputs(self, run: RunFolder) -> bool:
        stored = StoredResult(run, CLEAN).read(range(1))
        pixels = whole_images(run.chunk_path(CLEAN, 0), SAMPLED_IMAGES) if stored else None
        if not stored or pixels is None or pixels.shape[1:] != self.evaluator.test_set.shape:
            return True
        images = torch.from_numpy(pixels).to(self.evaluator.device)
        then = Verdicts(images, *(column[: len(images)].to(images.device) for column in stored.verdicts[1:]))
        labels = torch.tensor(run.record["labels"][: len(images)], device=images.device)
        was_random = "randomized" in stored.flags
        if was_random != self.judge.model.randomized or labels.max() >= self.evaluator.target.classes:
            return False
        labels = self.judge.goal.labels_for(images, labels, range(len(images)))
        now = self.judge.score(images, labels, Randomness.for_images(images, run.record["seed"]), images)
        is_close = not self.replays or bool((now.lead - then.lead).abs().median() <= self._tolerance)
        return is_close and self._scores_alike(now, then.scores)

    @property
    def _tolerance(self) -> float:
        return max(MARGIN_TOLERANCE, 4 * torch.finfo(self.judge.model.dtype).eps)

    def _scores_alike(self, now: Verdicts, then: Tensor) -> bool:
        self.compared = True
        if not self.replays:
            share = (now.scores + then) / 2
            return bool((now.scores - then).square().sum() <= 8 * (share * (1 - share)).sum() / SCORING_DRAWS + 0.1)
        if self.judge.model.randomized:
            return bool(((now.scores - then).abs() <= 2 / SCORING_DRAWS).all())
        # Outputs that are all tied have no range, and so no lead: that is no near miss.
        is_near = (now.lead.abs() <= self._tolerance / 10) & (now.lead != 0)
        return bool(((now.scores == then) | is_near).all())

    def _holds(self, own: RunRecords, result: Result, most: int | None) -> bool:
        """Whether the result's images get their scores, as far as this test set shares them. Breaks are tried first."""
        test_set, device, record = self.evaluator.test_set, self.evaluator.device, own.run.record
        is_same_set, stored = record["images"] == test_set.digest, StoredResult(own.run, result["name"])
        if not (is_same_set or own.clean.get("keys")):
            return True
        if is_random(result) != self.judge.model.randomized:
            return False
        count, is_clean = min(record["n"], len(test_set)), result is own.clean
        for rows in (each for each in chunks_of(test_set) if each.start < count) if is_clean else stored.chunks(count):
            rows = range(rows.start, min(rows.stop, count, rows.start + 8 * (most or count)))
            originals, labels = self.evaluator.batch(rows)
            shared = test_set.labels[rows.start : rows.stop].cpu().numpy() == record["labels"][rows.start : rows.stop]
            if not is_same_set:
                shared &= same_images({"keys": own.clean["keys"][8 * rows.start :]}, image_keys(originals))
            then = torch.from_numpy(result["scores"][rows.start : rows.stop]).to(device)
            harm = (own.clean["scores"] - result["scores"])[rows.start : rows.stop]
            ordered = np.flatnonzero(shared)[np.argsort(-harm[shared], kind="stable")]
            if len(places := torch.from_numpy(ordered[:most]).to(device)):
                images = originals if is_clean else stored.images(rows, test_set).to(device)
                randomness = Randomness.for_images(originals, result.get("judge_seed", record["seed"]))
                now = self.judge.score(images[places], labels[places], randomness[places], originals[places])
                if not self._scores_alike(now, then[places]):
                    return False
            if most:
                break
        return True
