"""Find the runs that a user means by a folder, a run's name, or a defense's name."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from advbench.base.errors import InputError, unknown
from advbench.base.numbers import format_eps
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import RunRecords, checked_record, records_that_count
from advbench.results.worst_case import Columns, family_of, flattened, pooled


def out_of(run: RunFolder) -> Path | None:
    """The output folder that holds a run, unless the run was copied somewhere on its own."""
    return run.path.parent.parent if run.path.parent.name == "runs" else None


def find_runs(name: str | Path, out: Path, *, withdrawn: bool = False) -> list[RunFolder]:
    """A folder or a run's full name finds that run. A defense's name finds its listed runs, or its withdrawn ones."""
    for path in (Path(name).expanduser(), out / "runs" / name):
        if (path / "run.json").is_file():
            return [RunFolder(path.resolve())]
    runs = [run for run in RunFolder.all_in(out.resolve()) if run.is_listed != withdrawn]
    if not runs:
        kind = "withdrawn runs" if withdrawn else "runs"
        raise InputError(f"{name} is not a run folder, and {out / 'runs'} has no {kind}. Check the path, or --out.")
    if found := [run for run in runs if checked_record(run)["defense"] == str(name)]:
        return found
    raise unknown("row", str(name), {run.record["defense"] for run in runs}, " Or give a board's `run`, or a folder.")


def ambiguous(name: str | Path, runs: Sequence[RunFolder]) -> InputError:
    def described(run: RunFolder) -> str:
        record = run.record
        words = [record["options"], record["arch"], record["recipe"], record["dataset"], record["norm"]]
        words += [format_eps(record["eps"]), f"n={record['n']}", f"seed={record['seed']}"]
        return f"\n  {run.name}  {' '.join(filter(None, words))}"

    return InputError(f"{name} could be any of {len(runs)} runs. Name one:{''.join(map(described, runs[:20]))}")


def find_run(name: str | Path, out: Path, *, withdrawn: bool = False) -> RunFolder:
    runs = find_runs(name, out, withdrawn=withdrawn)
    if len(runs) > 1:
        raise ambiguous(name, runs)
    return runs[0]


class Families:
    """Each run's family: itself, and the runs beside it that attack the same model with the same goal."""

    def __init__(self) -> None:
        self._by_out: dict[Path, dict[str, list[RunFolder]]] = {}
        self._read = lru_cache(256)(records_that_count)

    def records(self, run: RunFolder) -> tuple[RunRecords, list[RunRecords]]:
        """The run's own, and its whole family's."""
        if (out := out_of(run)) and out not in self._by_out:
            self._by_out[out] = {}
            for other in RunFolder.all_in(out):
                self._by_out[out].setdefault(family_of(other), []).append(other)
        relatives = self._by_out[out].get(family_of(run), []) if out else []
        own = self._read(run) or RunRecords.of(run)
        others = filter(None, (self._read(other) for other in relatives if other != run))
        return own, sorted([own, *others], key=lambda each: each.run.name)

    def pooled(self, run: RunFolder) -> Columns:
        return pooled(*self.records(run))

    def runs(self, run: RunFolder) -> list[RunFolder]:
        """Those that its rows rest on."""
        return sorted({run, *(result["run"] for result in flattened(self.pooled(run)))}, key=lambda each: each.name)
