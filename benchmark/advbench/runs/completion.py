"""Bring a run's folder up to a whole suite: find the chunks that are missing, have them attacked, and sum them up.

Nothing here calls a model, so it is the same whether this process attacks the chunks or a cluster does.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advbench.errors import InputError
from advbench.evaluation.bench import chunks_of, merged, sweep
from advbench.identity import digest
from advbench.options import require
from advbench.records import RunFolder
from advbench.runs.experiment import Experiment
from advbench.runs.superseding import supersede_others
from advbench.storage import slug


@dataclass(frozen=True)
class Pending:
    """A result's name, and what its record will say besides the verdicts."""

    result: str
    description: dict[str, Any]


@dataclass(frozen=True)
class Outline:
    """A column holds None where its attack does not apply."""

    path: Path
    columns: Mapping[str, Pending | None]
    options: Sequence[str]


@dataclass(frozen=True)
class Job:
    """Chunks for one column's attack, each with the number of rounds that it has had. Doing a job twice is harmless."""

    column: str
    result: str
    flags: frozenset[str]
    rounds: Mapping[range, int]


def complete(experiment: Experiment, outline: Outline, attack: Callable[[Job], None]) -> str:
    """Return the name of the suite's record."""
    folder, columns = RunFolder(outline.path), outline.columns
    require(any(columns.values()), f"None of {', '.join(columns)} applies to the trained model. Choose other attacks.")
    for column, pending in columns.items():
        if pending and not folder.result_path(pending.result).exists():
            with folder.locked(pending.result):
                if not folder.result_path(pending.result).exists():
                    _complete_result(experiment, folder, column, pending, attack)
    name = f"{slug(experiment.suite)}-{digest(list(columns), outline.options)[:8]}"
    record = {
        "suite": experiment.suite,
        "columns": {column: pending and pending.result for column, pending in columns.items()},
        "options": outline.options,
        "command": experiment.explicit_request.command(),
    }
    folder.write_suite(name, record)
    supersede_others(folder)
    return name


def _complete_result(
    experiment: Experiment, folder: RunFolder, column: str, pending: Pending, attack: Callable[[Job], None]
) -> None:
    search, result = experiment.searches[column], pending.result
    chunks = chunks_of(experiment.test_set, search.attack.chunk_size)
    rounds: Counter[range] = Counter()

    def solve(wanted: Sequence[range], flags: frozenset[str]) -> list[frozenset[str]]:
        # Rounds on record are replayed one by one, so a resumed sweep takes the very path of an unbroken one.
        missing = {
            rows: rounds[rows] for rows in wanted if len(folder.chunk_rounds(result, rows.start)) <= rounds[rows]
        }
        if missing:
            attack(Job(column, result, flags, missing))
        rounds.update(wanted)
        return [_on_record(folder.chunk_rounds(result, rows.start), folder)[rounds[rows] - 1] for rows in wanted]

    sweep(search.attack, chunks, solve)
    outcomes = [_on_record(folder.read_chunk(result, rows.start, images=False), folder) for rows in chunks]
    folder.write_result(result, pending.description, merged(outcomes))


def _on_record(found: Any, folder: RunFolder) -> Any:
    if not found:
        raise InputError(f"A finished chunk is missing from {folder.path}. Run the same command again.")
    return found
