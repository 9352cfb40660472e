"""Once somebody's experiment gives another model, the board shows the new run. The old records stay."""

import glob
import os
from pathlib import Path
from typing import Any

from advbench.base.digests import digest
from advbench.base.progress import say
from advbench.base.storage import locked, read_record, slug, write_record
from advbench.results.run_folder import IDENTIFYING_FIELDS, RunFolder, now
from advbench.runs.experiment import Experiment

SUPERSEDED = "superseded"


def origin_of(experiment: Experiment) -> str:
    """Who ran what, and from where. Paths count from the output folder, so a project may be moved."""
    request, out = experiment.request, experiment.workspace.out.resolve()
    plugin = experiment.registry.entries("defenses")[request.defense].origin if request.defense else ""
    places = [Path.cwd(), *([Path(plugin)] if Path(plugin).is_file() else [])]
    relative = [os.path.relpath(place, out) if place.drive == out.drive else str(place) for place in places]
    return digest(os.path.expanduser("~"), relative, request.defense, request.model, experiment.workspace.dataset_spec)  # noqa: PTH111


def supersede_others(run: RunFolder, origin: str) -> None:
    runs = run.path.parent
    # Without the lock, two versions that finish together could each withdraw the other.
    with locked(runs / ".locks" / SUPERSEDED):
        run.add_provenance(origins=sorted({*run.provenance().get("origins", []), origin}))
        if not run.is_listed:
            if read_record(run.withdrawal_path)["reason"] != SUPERSEDED:
                return
            run.withdrawal_path.unlink()
        for path in sorted(runs.glob(f"{glob.escape(slug(run.record['defense']))}-*/run.json")):
            other = RunFolder(path.parent)
            is_own = other.provenance().get("origins") == [origin] and not other.merge_path.exists()
            if other != run and is_own and other.is_listed and _name_of(other) == _name_of(run):
                write_record(other.withdrawal_path, {"reason": SUPERSEDED, "by": run.name, "created": now()})
                say(
                    f"{run.name} replaces {other.name}, which the same command made from another model or other "
                    f"images. To list both: advbench withdraw {other.name} --undo"
                )


def _name_of(run: RunFolder) -> list[Any]:
    return [run.record[field] for field in IDENTIFYING_FIELDS]
