"""`judge`: score somebody's adversarial images against a row's model, and lower the row if they are better."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advbench.base.errors import InputError, require
from advbench.evidence.consent import Consent
from advbench.leaderboard.boards import update_all_boards
from advbench.leaderboard.lookup import Families, find_run, out_of
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import RunRecords
from advbench.results.schema import DISPUTE, percent
from advbench.results.worst_case import flattened, pooled, worst_scores

if TYPE_CHECKING:
    from torch import Tensor

    from advbench.evaluation.chunks import Outcome
    from advbench.evaluation.evaluator import Evaluator

_CHUNK = 250


@dataclass(frozen=True)
class Ruling:
    """Accuracies are percentages. `accuracy` is that under these images alone, with clean ones for those left out."""

    run: str
    images: int
    accuracy: float
    worst_before: float
    worst_after: float
    lowered: bool
    on_overall_board: bool


def judge(row: str | Path, images: Any, out: str | Path = ".", *, by: str = "", **consent: Any) -> Ruling:
    """Score `images` against the model of `row`. They go on record only if they lower its overall worst case.

    `images` is a file, an array in the test set's order, or a mapping with `images` and `indices`. `by` credits their
    author. The other keywords are those of `verify`.
    """
    from advbench.base.digests import tensor_digest
    from advbench.evaluation.chunks import chunks_of, merged
    from advbench.evaluation.judge import check_candidates
    from advbench.evidence.rebuilding import differences, rebuild
    from advbench.evidence.rescoring import Rescoring
    from advbench.evidence.submission import read_submission

    run = find_run(row, Path(out))
    require(not run.withdrawal_path.exists(), f"{run.name} is withdrawn, so it is on no board to be lowered.")
    own, on_record = RunRecords.of(run), flattened(pooled(Families().records(run)))
    experiment = rebuild(run, Consent(**consent))
    _refuse_other_model(run, differences(run, experiment))
    test_set, threat = experiment.test_set, experiment.threats[0]
    indices, candidates = read_submission(images, test_set)
    author = str(images) if isinstance(images, str | Path) else "The submission"
    candidates = check_candidates(candidates, test_set.batch(indices)[0], threat, author)
    rescoring = Rescoring(evaluator := experiment.evaluator(speedups=()), threat)
    rescoring.clean(own.clean)
    _refuse_other_model(run, rescoring.problems)

    # The run's own draws are public, and images could be fitted to them. These draws depend on the images.
    key = tensor_digest({"indices": indices, "images": candidates})
    seed, name = int(key[:12], 16), f"{DISPUTE}-{key[:12]}"
    chunks = {rows: _judged(evaluator, rows, indices, candidates, seed) for rows in chunks_of(test_set, _CHUNK)}
    verdicts = (whole := merged(list(chunks.values()))).verdicts
    selection = verdicts.selection.round(decimals=7).cpu().numpy() if evaluator.judge.model.randomized else None
    brought = {"scores": verdicts.scores.cpu().numpy(), "selection": selection}
    before = percent(worst_scores(on_record or [own.clean]).mean())
    after = percent(worst_scores([*on_record, brought]).mean())
    if lowered := after < before and not run.result_path(name).exists():
        description = {"attack": DISPUTE, "view": "", "options": {"by": by} if by else {}, "version": "1"}
        _record(run, name, description | {"ranks": False, "judge_seed": seed}, chunks, whole)
    ranked = any(result["ranks"] for result in on_record)
    accuracy = percent(verdicts.scores.mean())
    return Ruling(run.name, len(indices), accuracy, before, after if lowered else before, lowered, ranked)


def _refuse_other_model(run: RunFolder, problems: list[str]) -> None:
    if problems:
        raise InputError(
            f"This is not the model or the data of {run.name}, so nothing was judged. {' '.join(problems)}"
        )


def _judged(evaluator: "Evaluator", rows: range, indices: "Tensor", candidates: "Tensor", seed: int) -> "Outcome":
    from advbench.base.randomness import Randomness
    from advbench.evaluation.chunks import Outcome

    began, passes = time.perf_counter(), evaluator.meter.passes
    images, labels = evaluator.test_set.batch(rows, evaluator.device)
    randomness, here = Randomness.for_images(images, seed), (indices >= rows.start) & (indices < rows.stop)
    with evaluator.running():
        held = evaluator.judge.score(images, labels, randomness)
        if here.any():
            places = (indices[here] - rows.start).to(evaluator.device)
            held = evaluator.judge.challenge(held, places, candidates[here].to(evaluator.device), labels, randomness)
    return Outcome(
        held, frozenset(evaluator.target.flags), evaluator.meter.passes - passes, time.perf_counter() - began
    )


def _record(
    run: RunFolder, name: str, description: dict[str, Any], chunks: dict[range, "Outcome"], whole: "Outcome"
) -> None:
    from advbench.results.stored_result import StoredResult

    with run.locked(name):
        for rows, outcome in chunks.items():
            StoredResult(run, name).write(rows, outcome)
        StoredResult(run, name).finish(description, whole)
    if home := out_of(run):
        update_all_boards(home)
