"""Once code or weights change under the same name, the board shows the new run. The old records stay."""

import glob
from typing import Any

from advbench.base.storage import locked, read_record, slug, write_record
from advbench.results.run_folder import IDENTIFYING_FIELDS, RunFolder, now

SUPERSEDED = "superseded"


def supersede_others(run: RunFolder) -> None:
    runs = run.path.parent
    # Without the lock, two versions that finish together could each withdraw the other.
    with locked(runs / ".locks" / SUPERSEDED):
        if run.withdrawal_path.exists():
            if read_record(run.withdrawal_path)["reason"] != SUPERSEDED:
                return
            run.withdrawal_path.unlink()
        for path in runs.glob(f"{glob.escape(slug(run.record['defense']))}-*/run.json"):
            other = RunFolder(path.parent)
            # A run that was merged in is somebody else's, and no older version of this one.
            untouchable = other == run or other.withdrawal_path.exists() or (other.path / "merged.json").exists()
            if not untouchable and _name_of(other) == _name_of(run):
                write_record(other.withdrawal_path, {"reason": SUPERSEDED, "by": run.name, "created": now()})


def _name_of(run: RunFolder) -> list[Any]:
    request = run.record["request"]
    return [*(run.record[field] for field in IDENTIFYING_FIELDS), request["model"], request["dataset"]]
