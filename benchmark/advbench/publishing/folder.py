"""Put published files into a folder, beside the user's own."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from advbench.base.errors import InputError, require
from advbench.base.storage import read_record, write_record

MANIFEST = ".advbench-files.json"
Content = str | Path | Callable[[Path], None]
"""Text, a file to copy, or a function that writes the file."""


def replace_contents(folder: Path, files: Mapping[str, Content], is_replaced: Callable[[str], bool]) -> None:
    """Of the files that an earlier `publish` wrote, those that `is_replaced` go. The user's, such as a CNAME, stay."""
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Give --to a folder.")
    ours = set(read_record(folder / MANIFEST)["files"]) if (folder / MANIFEST).exists() else set()
    if theirs := [name for name in files if name not in ours and name != ".nojekyll" and (folder / name).exists()]:
        raise InputError(f"{folder / theirs[0]} is in the way, and advbench did not write it. Give another --to.")
    folder.mkdir(parents=True, exist_ok=True)
    # Everything is written before anything is replaced, so a full disk leaves the old files whole.
    with TemporaryDirectory(prefix=".advbench-", dir=folder) as scratch:
        for place, content in enumerate(files.values()):
            _write(Path(scratch, str(place)), content)
        # Listed first, so that an interrupted publish leaves no file that the next one would take for the user's.
        write_record(folder / MANIFEST, {"files": sorted(ours.union(files))})
        for parent in {(folder / name).parent for name in files}:
            parent.mkdir(parents=True, exist_ok=True)
        for place, name in enumerate(files):
            Path(scratch, str(place)).replace(folder / name)
    stale = set(filter(is_replaced, ours.difference(files)))
    for name in stale:
        _remove((folder / name).resolve(), folder.resolve())
    write_record(folder / MANIFEST, {"files": sorted(ours.union(files) - stale)})


def _write(path: Path, content: Content) -> None:
    if isinstance(content, str):
        path.write_bytes(content.encode())
    elif isinstance(content, Path):
        shutil.copyfile(content, path)
    else:
        content(path)


def _remove(path: Path, folder: Path) -> None:
    if path.is_relative_to(folder) and path.is_file():
        path.unlink()
        for parent in path.parents:
            if parent == folder or any(parent.iterdir()):
                break
            parent.rmdir()
