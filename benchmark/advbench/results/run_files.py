"""The files of a run folder that may be shown, packed or copied. The folder may be a stranger's."""

import hashlib
import re
from pathlib import Path

from advbench.base.storage import slug

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+=@,-]{0,200}"
_DATA_FILE = re.compile(rf"({_PART}/){{0,3}}{_PART}\.(json|safetensors|csv|png|txt)")


def is_data_file(relative: str) -> bool:
    """Whether a path is plain, stays inside its folder, and names data rather than code."""
    return bool(_DATA_FILE.fullmatch(relative))


def data_files(folder: Path) -> list[Path]:
    """Links are left out, because one could lead to any of the user's files."""
    if folder.is_symlink() or not folder.is_dir():
        return []
    inside = folder.resolve()
    plain = (path for path in sorted(inside.rglob("*")) if is_data_file(path.relative_to(inside).as_posix()))
    return [folder / path.relative_to(inside) for path in plain if path.is_file() and path.resolve() == path]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_name_of(run: str) -> str:
    """A run's name if it is safe in a path, as those that advbench gives are. A board can name anything."""
    if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,120}", run):
        return run
    return f"{slug(run)}-{hashlib.sha256(run.encode(errors='replace')).hexdigest()[:8]}"
