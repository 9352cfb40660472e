"""`judge`: score somebody's adversarial images against a row's model, and lower the row if they are better."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advbench.base.errors import InputError, require
from advbench.base.numbers import ANY_RADIUS
from advbench.evidence.consent import Consent
from advbench.leaderboard.boards import update_all_boards
from advbench.leaderboard.lookup import Families, find_run, out_of
from advbench.leaderboard.rows import rows_of_run
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import RunRecords
from advbench.results.schema import DISPUTE, OVERALL, percent
from advbench.results.worst_case import flattened, worst_scores

if TYPE_CHECKING:
    from torch import Tensor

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
    from advbench.evaluation.chunks import chunks_of
    from advbench.evaluation.judge import check_candidates
    from advbench.evidence.rebuilding import differences, rebuild
    from advbench.evidence.rescoring import Rescoring
    from advbench.evidence.submission import read_submission
    from advbench.runs.brought_images import Brought

    run = find_run(row, Path(out))
    require(run.is_listed, f"{run.name} is withdrawn, so it is on no board to be lowered.")
    require(
        run.record["eps"] != ANY_RADIUS,
        f"{run.name} has no radius. Judge a row that has one: its breaks count here too.",
    )
    own, on_record = RunRecords.of(run), flattened(Families().pooled(run))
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

    def propose(rows: range, _originals: "Tensor") -> tuple["Tensor", "Tensor"]:
        here = (indices >= rows.start) & (indices < rows.stop)
        return indices[here] - rows.start, candidates[here]

    brought = Brought(evaluator, threat, chunks_of(test_set, _CHUNK), propose, seed)
    before = percent(worst_scores(on_record or [own.clean]).mean())
    after = percent(worst_scores([*on_record, brought.result]).mean())
    if lowered := after < before and not run.result_path(name).exists():
        description = {"attack": DISPUTE, "options": {"by": by} if by else {}, "code_key": experiment.model.key}
        brought.record(run, name, description | {"judge_seed": seed})
        if home := out_of(run):
            update_all_boards(home)
    ranked = OVERALL in rows_of_run(*Families().records(run)).listed
    accuracy = percent(brought.result["scores"].mean())
    return Ruling(run.name, len(indices), accuracy, before, after if lowered else before, lowered, ranked)


def _refuse_other_model(run: RunFolder, problems: list[str]) -> None:
    if problems:
        raise InputError(
            f"This is not the model or the data of {run.name}, so nothing was judged. {' '.join(problems)}"
        )
