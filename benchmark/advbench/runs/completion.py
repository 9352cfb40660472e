"""Bring a run's folder up to a whole suite: find the chunks that are missing, have them attacked, and sum them up.

Nothing here calls a model, so it is the same whether this process attacks the chunks or a cluster does.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advbench.base.digests import digest
from advbench.base.errors import require
from advbench.base.storage import slug
from advbench.evaluation.chunks import merged
from advbench.results.run_folder import RunFolder
from advbench.results.stored_result import StoredResult
from advbench.runs.driver import Rounds, sweep
from advbench.runs.experiment import Experiment
from advbench.runs.superseding import origin_of, supersede_others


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
    """Chunks for one column's attack."""

    column: str
    result: str
    flags: frozenset[str]
    rounds: Rounds


def complete(experiment: Experiment, outline: Outline, attack: Callable[[Job], None]) -> str:
    """Return the name of the suite's record."""
    folder, columns = RunFolder(outline.path), outline.columns
    require(
        any(columns.values()) or not columns,
        f"None of {', '.join(columns)} applies to the trained model. Choose other attacks.",
    )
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
    supersede_others(folder, origin_of(experiment))
    return name


def _complete_result(
    experiment: Experiment, folder: RunFolder, column: str, pending: Pending, attack: Callable[[Job], None]
) -> None:
    def work(flags: frozenset[str], rounds: Rounds) -> None:
        attack(Job(column, pending.result, flags, rounds))

    stored = StoredResult(folder, pending.result)
    chunks = sweep(experiment.searches[column].attack, experiment.test_set, stored.rounds, work)
    stored.finish(pending.description, merged([*filter(None, map(stored.read, chunks))]))
