"""Derive rows again only for the runs whose records changed. Per-image scores make records slow to read."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from advbench.base.storage import write_bytes
from advbench.leaderboard.rows import RunRows, rows_of_run
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import records_that_count
from advbench.results.schema import Row
from advbench.results.worst_case import family_of

DERIVATION_VERSION = 5
"""Raise it whenever the same records would give other rows."""


class Derived(NamedTuple):
    """`listed` and `asked` are those of RunRows. `last_run` says when each `attack=version` last gave a result."""

    stamp: str
    family: str
    weights: str
    listed: dict[str, Row]
    asked: dict[str, tuple[str, Row]]
    last_run: dict[str, str]


def _stamp(run: RunFolder) -> str:
    """Changes when a record is added, removed or rewritten, even with its old modification time."""
    states = []
    for part in ("", "results", "suites"):
        with suppress(FileNotFoundError), os.scandir(f"{run.path}/{part}") as files:
            states += [(file.name, file.stat()) for file in files if file.name[0] != "." and file.name[-5:] == ".json"]
    return repr(
        sorted((name, state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino) for name, state in states)
    )


def _remembered(path: Path) -> dict[str, Derived]:
    try:
        kept: Any = json.loads(path.read_bytes())
        return {name: Derived(*fields) for name, fields in kept[str(DERIVATION_VERSION)].items()}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def derived_rows(out: Path) -> dict[str, Derived]:
    """For each run under `out`. One that is withdrawn has no rows."""
    path = out / "leaderboards" / ".rows.cache"
    known = _remembered(path)
    runs = {run.name: run for run in RunFolder.all_in(out)}
    stamps = {name: _stamp(run) for name, run in runs.items()}
    current = {name: each for name, each in known.items() if each.stamp == stamps.get(name)}
    family = {name: current[name].family if name in current else family_of(run) for name, run in runs.items()}
    stale = {each.family for name, each in known.items() if name not in current}
    stale |= {family[name] for name in runs if name not in current}
    members: dict[str, list[RunFolder]] = {}
    for name, run in runs.items():
        if family[name] in stale:
            members.setdefault(family[name], []).append(run)
    for key, group in members.items():
        records = {run: each for run in group if (each := records_that_count(run))}
        for run in group:
            own = records[run] if run.is_listed else None
            rows = rows_of_run(own, list(records.values())) if own else RunRows({}, {})
            results = sorted(own.attacks.values() if own else (), key=lambda result: result["created"])
            last_run = {f"{result['attack']}={result['version']}": result["created"] for result in results}
            current[run.name] = Derived(stamps[run.name], key, str(run.record.get("weights")), *rows, last_run)
    if stale:
        write_bytes(path, json.dumps({DERIVATION_VERSION: current}).encode())
    return dict(sorted(current.items()))


def runs_with_weights(out: Path, weights: str) -> list[RunFolder]:
    """Those that are withdrawn too."""
    return [RunFolder(out / "runs" / name) for name, each in derived_rows(out).items() if each.weights == weights]
