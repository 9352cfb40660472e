"""`verify`: do the boards follow from the records, and the records from the images, weights and data?"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError, require
from advbench.evidence.archive import is_archive, unpacked
from advbench.evidence.consent import Consent
from advbench.leaderboard.board_file import read_board
from advbench.leaderboard.boards import board_files
from advbench.leaderboard.lookup import Families, find_runs, out_of
from advbench.leaderboard.rows import rows_in_format_1, rows_of_run
from advbench.leaderboard.versions import unmarked
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import RunRecords
from advbench.results.schema import Row, attack_columns, without_folders

Listing = tuple[Path, Row]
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
    """Check `rows` (names, run or output folders, boards, evidence archives), or else every row under `out`.

    `records_only` stops at comparing boards with records, and needs no model or images. The other keywords say what
    may be loaded: `model`, `weights`, `dataset`, `plugins`, `trust`, `device` and `batch_size`.
    """
    named, allowed = [rows] if isinstance(rows, str | Path) else list(rows), Consent(**consent)
    families, selection = Families(), _Selection(Path(out).expanduser().resolve())
    with ExitStack() as stack:
        for name in named:
            selection.add(stack.enter_context(unpacked(Path(name).expanduser())) if _is_packed(name) else name)
        if not named:
            selection.add_folder(selection.out)
        require(
            bool(selection.runs or selection.absent),
            f"There is no run in {out}. Name a run folder or an archive, or give --out.",
        )
        found: dict[RunFolder, Verification] = {}
        # Each is checked as soon as it is met, while its records are still in memory.
        for run in (relative for each in selection.runs for relative in _relatives(each, families)):
            if run not in found:
                found[run] = _verify(run, selection.listings(run), families, None if records_only else allowed)
    absent = sorted(selection.absent)
    unchecked = (Verification(run, unchecked="It is on a board, but its folder is not here.") for run in absent)
    return [*found.values(), *unchecked]


def _relatives(run: RunFolder, families: Families) -> list[RunFolder]:
    """A row's worst case may rest on other runs. If one is damaged, the check of this one says so."""
    with suppress(InputError):
        return [run, *families.runs(run)]
    return [run]


def _is_board(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".csv"


def _is_packed(name: str | Path) -> bool:
    return is_archive(name) and not _is_board(name)


def _by_run(paths: Iterable[Path]) -> dict[str, list[Listing]]:
    listed: dict[str, list[Listing]] = {}
    for path in paths:
        for row in read_board(path):
            listed.setdefault(row["run"], []).append((path, row))
    return listed


class _Selection:
    """The runs that the user named, the names of those that are only on a board, and the boards to hold them to."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.runs: list[RunFolder] = []
        self.absent: set[str] = set()
        self._named_boards: dict[RunFolder, list[Listing]] = {}
        self._boards_in = cache(lambda home: _by_run(board_files(home / "leaderboards")))

    def add(self, name: str | Path) -> None:
        path = Path(name).expanduser().resolve()
        if _is_board(name):
            self._add_board(path)
        elif (path / "runs").is_dir() or (path / "leaderboards").is_dir():
            self.add_folder(path)
        else:
            self.runs += find_runs(name, self.out)

    def add_folder(self, home: Path) -> None:
        present, listed = RunFolder.all_in(home), self._boards_in(home)
        self.runs += [run for run in present if run.name in listed or run.is_listed]
        self.absent |= set(listed).difference(run.name for run in present)

    def _add_board(self, path: Path) -> None:
        present = {run.name: run for home in (self.out, path.parent.parent) for run in RunFolder.all_in(home)}
        for name, listings in _by_run([path]).items():
            if name in present:
                self.runs.append(present[name])
                self._named_boards.setdefault(present[name], []).extend(listings)
            else:
                self.absent.add(name)

    def listings(self, run: RunFolder) -> list[Listing]:
        return self._named_boards.get(run) or self._boards_in(out_of(run) or self.out).get(run.name, [])


def _verify(run: RunFolder, listed: Sequence[Listing], families: Families, consent: Consent | None) -> Verification:
    found = Verification(run.name, board_rows=len(listed))
    try:
        own, family = families.records(run)
    except InputError as error:
        found.problems.append(str(error))
        return found
    named = {str(result) for suite in own.suites.values() for result in suite["columns"].values() if result}
    found.problems += [f"The result {name} is missing from the records." for name in sorted(named - set(own.attacks))]
    derived = list(rows_of_run(own, family).listed.values()) if run.is_listed else []
    for path, row in listed:
        faults = _board_faults(unmarked(row), derived)
        if faults and derived and not row["method"] and not _board_faults(unmarked(row), rows_in_format_1(own, family)):
            if any(fault.startswith("worst is") for fault in faults):
                found.notes.append(
                    f"{path.name} is of format 1, and leaves out known breaks. `advbench merge` adds them."
                )
        else:
            found.problems += [f"{path.name}: {fault}" for fault in faults]
    if consent:
        try:
            _rescore(own, consent, found)
        except InputError as error:
            found.unchecked = str(error)
    return found


def _same(column: str, shown: Any, true: Any) -> bool:
    if isinstance(shown, float) and isinstance(true, int | float):
        return math.isclose(shown, true, abs_tol=0 if column == "eps" else _AS_PRINTED)
    return shown == true or (isinstance(true, str) and shown == without_folders(true))


def _board_faults(row: Row, derived: Sequence[Row]) -> list[str]:
    def faults(truth: Row) -> Iterator[str]:
        for name in dict.fromkeys([*truth, *attack_columns([row])]):
            if not _same(name, shown := row.get(name), true := truth.get(name)):
                yield f"{name} is {shown!r}, but the records give {true!r}."

    candidates = [list(faults(truth)) for truth in derived if truth["suite"] == row["suite"]]
    return min(candidates, key=len, default=["the records give no such row, or it was withdrawn."])


def _rescore(own: RunRecords, consent: Consent, found: Verification) -> None:
    from advbench.evaluation.judge import JUDGE_VERSION
    from advbench.evidence.rebuilding import differences, rebuild
    from advbench.evidence.rescoring import Rescoring
    from advbench.runs.behaviour import code_key_of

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
    rescoring = Rescoring(experiment.evaluator(speedups=()), threat := experiment.threats[0])
    rescoring.clean(own.clean)
    for result in own.attacks.values():
        rescoring.attack(run, result, own.clean)
    found.problems += rescoring.problems
    found.images = rescoring.images
    if experiment.model.key not in {code_key_of(run), *(result.get("code_key") for result in own.attacks.values())}:
        found.notes.append("The model's code or settings are not exactly those of the run.")
    if rescoring.ties:
        found.notes.append(f"{rescoring.ties} verdicts differ only where two logits are tied to within rounding.")
    if not rescoring.replays:
        found.notes.append("The model's draws cannot be replayed, so its scores were checked to within their noise.")
    if 0 < rescoring.largest_change < 0.9 * threat.eps < math.inf:
        found.notes.append(
            f"No stored image is further than {rescoring.largest_change:.4g} out, though the threat is {threat}."
        )
