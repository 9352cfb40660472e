"""A row's evidence as one zip file: a small output folder, with the row's own lines of the boards."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from advbench.base.errors import InputError
from advbench.base.limits import opened_archive
from advbench.base.storage import replacing
from advbench.leaderboard.board_file import board_text
from advbench.leaderboard.boards import board_of
from advbench.results.run_files import data_files, is_data_file
from advbench.results.run_folder import RunFolder
from advbench.results.schema import Row, grouped


def pack(runs: Sequence[RunFolder], rows: Sequence[Row], path: Path) -> None:
    """`runs` are the row's own, and any other whose attacks count towards its worst case."""
    with (
        replacing(path) as scratch,
        zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped,
    ):
        for alike in grouped(rows, board_of):
            zipped.writestr(f"leaderboards/{board_of(alike[0])}.csv", board_text(alike))
        for run in runs:
            for file in data_files(run.path):
                zipped.write(file, f"runs/{run.name}/{file.relative_to(run.path).as_posix()}", compresslevel=1)


def is_archive(source: str | Path) -> bool:
    return Path(source).expanduser().is_file() and Path(source).name != "run.json"


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A temporary output folder with the archive's records. Members of any other kind or place are never written."""
    with tempfile.TemporaryDirectory(prefix="advbench-") as folder:
        try:
            with opened_archive(path) as zipped:
                members = [member for member in zipped.infolist() if _belongs(member.filename)]
                size = sum(member.file_size for member in members)
                if size > shutil.disk_usage(folder).free:
                    raise InputError(
                        f"{path} needs {size:,} bytes in {Path(folder).parent}. Set TMPDIR to a larger disk."
                    )
                zipped.extractall(folder, members)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotADirectoryError, FileExistsError) as error:
            raise InputError(
                f"{path} is not a sound zip file ({error}). Fetch it again, or give a run folder."
            ) from None
        if not RunFolder.all_in(Path(folder)):
            raise InputError(f"{path} holds no runs/NAME/run.json. Give an archive from `advbench publish --evidence`.")
        yield Path(folder).resolve()


def _belongs(member: str) -> bool:
    top, _, rest = member.partition("/")
    return top in ("runs", "leaderboards") and is_data_file(rest)
