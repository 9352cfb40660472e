"""Derive rows again only for the runs whose records changed. Per-image scores make records slow to read."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from advbench.base.storage import write_bytes
from advbench.leaderboard.rows import family_rows
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import RunRecords
from advbench.results.schema import Row
from advbench.results.worst_case import family_of

DERIVATION_VERSION = 3
"""Raise it whenever the same records would give other rows."""


class Derived(NamedTuple):
    """`rows` are by suite record, and `last_run` says when each `attack=version` last gave a result."""

    stamp: str
    family: str
    rows: dict[str, Row]
    last_run: dict[str, str]


def _stamp(run: RunFolder) -> str:
    """Changes when a record is added, removed or rewritten, even with its old modification time."""
    states = [("", run.record_path.stat())]
    for part in ("results", "suites"):
        with suppress(FileNotFoundError), os.scandir(f"{run.path}/{part}") as files:
            states += [(file.name, file.stat()) for file in files if not file.name.startswith(".")]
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
    """For each run under `out` that is not withdrawn."""
    path = out / "leaderboards" / ".rows.cache"
    known = _remembered(path)
    runs = {run.name: run for run in RunFolder.all_in(out) if not run.withdrawal_path.exists()}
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
        records = [RunRecords.of(run) for run in group]
        results = sorted((result for own in records for result in own.attacks.values()), key=lambda r: r["created"])
        last_run = {f"{result['attack']}={result['version']}": result["created"] for result in results}
        for name, rows in family_rows(records).items():
            current[name] = Derived(stamps[name], key, rows, last_run)
    if stale:
        write_bytes(path, json.dumps({DERIVATION_VERSION: current}).encode())
    return dict(sorted(current.items()))
