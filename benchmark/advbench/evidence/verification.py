"""`verify`: do the boards follow from the records, and the records from the images, weights and data?"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from advbench.errors import InputError
from advbench.evidence.archive import is_archive, unpacked
from advbench.evidence.consent import Consent
from advbench.leaderboard.board_file import read_board
from advbench.leaderboard.boards import board_files
from advbench.leaderboard.lookup import Families, find_runs, out_of
from advbench.leaderboard.rows import Findings, Row, attacks_met, family_rows
from advbench.leaderboard.versions import unmarked
from advbench.options import require
from advbench.records import RunFolder

_AS_PRINTED = 0.0051
"""A spreadsheet may keep two decimals. One image in 10,000 moves a percentage by twice as much."""


@dataclass
class Verification:
    """What was found for one run. `unchecked` says why it could not be scored again, which is no pass either."""

    run: str
    problems: list[str] = field(default_factory=list)
    unchecked: str = ""
    notes: list[str] = field(default_factory=list)
    images: int = 0
    board_rows: int = 0

    @property
    def ok(self) -> bool:
        return not (self.problems or self.unchecked)


def verify(
    rows: str | Path | Iterable[str | Path] = (), out: str | Path = ".", *, records_only: bool = False, **consent: Any
) -> list[Verification]:
    """Check `rows` (run folders, names, output folders or evidence archives), or else every row under `out`.

    `records_only` stops at comparing boards with records, and needs no model or images. The other keywords say what
    may be loaded: `model`, `weights`, `dataset`, `plugins`, `trust`, `device` and `batch_size`.
    """
    named, allowed = [rows] if isinstance(rows, str | Path) else list(rows), Consent(**consent)
    boards, families = cache(_board_rows), Families()
    found: list[Verification] = []
    with ExitStack() as stack:
        runs: list[RunFolder] = []
        for name in named or [Path(out)]:
            source = stack.enter_context(unpacked(Path(name).expanduser())) if is_archive(name) else name
            home = Path(source).expanduser().resolve()
            if not named or (home / "runs").is_dir() or (home / "leaderboards").is_dir():
                present = RunFolder.all_in(home)
                runs += [run for run in present if run.name in boards(home) or not run.withdrawal_path.exists()]
                absent = sorted(set(boards(home)).difference(run.name for run in present))
                found += [
                    Verification(run, unchecked="It is on a board, but its folder is not here.") for run in absent
                ]
            else:
                runs += find_runs(source, Path(out))
        require(bool(runs or found), f"There is no run in {out}. Name a run folder or an archive, or give --out.")
        for run in _with_relatives(runs, families):
            homes = dict.fromkeys(filter(None, [out_of(run)]))
            listed = [each for home in homes for each in boards(home).get(run.name, [])]
            found.append(_verify(run, listed, families, None if records_only else allowed))
    return found


def _with_relatives(runs: Sequence[RunFolder], families: Families) -> list[RunFolder]:
    """A row's overall worst case rests on every run of its family."""
    return list(dict.fromkeys(relative for run in runs for relative in (run, *families.runs(run))))


def _board_rows(out: Path) -> dict[str, list[tuple[Path, Row]]]:
    listed: dict[str, list[tuple[Path, Row]]] = {}
    for path in board_files(out / "leaderboards"):
        for row in read_board(path):
            listed.setdefault(row["run"], []).append((path, row))
    return listed


def _verify(
    run: RunFolder, listed: Sequence[tuple[Path, Row]], families: Families, consent: Consent | None
) -> Verification:
    found = Verification(run.name, board_rows=len(listed))
    try:
        family = families.findings(run)
    except InputError as error:
        found.problems.append(str(error))
        return found
    own = next(findings for findings in family if findings.run == run)
    named = {str(result) for suite in own.suites.values() for result in suite["columns"].values() if result}
    found.problems += [f"The result {name} is missing from the records." for name in sorted(named - set(own.attacks))]
    derived = [] if run.withdrawal_path.exists() else list(family_rows(family)[run.name].values())
    found.problems += [
        f"{path.name}: {fault}" for path, row in listed for fault in _board_faults(unmarked(row), derived)
    ]
    if consent:
        try:
            _rescore(own, consent, found)
        except InputError as error:
            found.unchecked = str(error)
    return found


def _board_faults(row: Row, derived: Sequence[Row]) -> list[str]:
    def faults(truth: Row) -> Iterator[str]:
        for name in dict.fromkeys([*truth, *attacks_met(row)]):
            shown, true = row.get(name), truth.get(name)
            numbers = isinstance(shown, float) and isinstance(true, int | float)
            if not (
                math.isclose(shown, true, abs_tol=0 if name == "eps" else _AS_PRINTED) if numbers else shown == true
            ):
                yield f"{name} is {shown!r}, but the records give {true!r}."

    candidates = [list(faults(truth)) for truth in derived if truth["suite"] == row["suite"]]
    return min(candidates, key=len, default=["the records give no such row, or it was withdrawn."])


def _rescore(own: Findings, consent: Consent, found: Verification) -> None:
    from advbench.evaluation.judge import JUDGE_VERSION
    from advbench.evidence.rebuilding import differences, rebuild
    from advbench.evidence.rescoring import Rescoring

    run, made_by = own.run, own.run.record["judge"].get("version")
    require(made_by == JUDGE_VERSION, f"Judge version {made_by} scored it, and this advbench has {JUDGE_VERSION}.")
    require(
        (run.path / "images").is_dir() or not own.attacks,
        "Its adversarial images are not here. Get the evidence archive, or check the boards alone with --records-only.",
    )
    experiment = rebuild(run, consent)
    if mismatches := differences(run, experiment):
        found.problems += mismatches
        return
    rescoring = Rescoring(experiment.bench(speedups=()), threat := experiment.threats[0])
    rescoring.clean(own.clean)
    for result in own.attacks.values():
        rescoring.attack(run, result, own.clean)
    found.problems += rescoring.problems
    found.images = rescoring.images
    if experiment.subject.key != run.record["model_key"]:
        found.notes.append("The model's code or settings are not exactly those of the run.")
    if rescoring.ties:
        found.notes.append(f"{rescoring.ties} verdicts differ only where two logits are tied to within rounding.")
    if not rescoring.replays:
        found.notes.append("The model's draws cannot be replayed, so its scores were checked to within their noise.")
    if 0 < rescoring.largest_change < 0.9 * threat.eps:
        found.notes.append(
            f"No stored image is further than {rescoring.largest_change:.4g} out, though the threat is {threat}."
        )
