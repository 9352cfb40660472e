"""Take a row off the boards, or put it back. Its records stay."""

from pathlib import Path

from advbench.base.errors import require
from advbench.base.storage import write_record
from advbench.leaderboard.boards import board_name, update_all_boards
from advbench.leaderboard.lookup import find_run, out_of
from advbench.results.run_folder import now
from advbench.results.run_records import checked_record


def withdraw(row: str | Path, out: str | Path = ".", *, reason: str = "", undo: bool = False) -> Path:
    """Withdraw a run from every board, or with `undo` list it again. Returns the run's folder."""
    run = find_run(row, Path(out), withdrawn=undo)
    record, home = checked_record(run), out_of(run)
    require(home is not None, f"{run.path} is not in a runs/ folder, so it is on no board.")
    assert home is not None
    if undo:
        require(not run.is_listed, f"{run.name} is not withdrawn.")
        run.withdrawal_path.unlink()
        # It was asked for, so the command that replaced it must not do so again.
        run.add_provenance(origins=sorted({*run.provenance().get("origins", []), "kept"}))
    else:
        write_record(run.withdrawal_path, {"reason": reason, "created": now()})
    update_all_boards(home, also=[board_name(record["dataset"], record["norm"], record["eps"])])
    return run.path
