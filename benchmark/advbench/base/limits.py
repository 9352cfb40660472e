"""The largest inputs that are read. Each is checked against a file's header, before memory is spent on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from advbench.base.errors import InputError

MAX_IMAGE_PIXELS = 150_000_000
MAX_CLASSES = 100_000
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 2**30


def check_expansion(path: Path, expanded_bytes: int) -> None:
    stored = path.stat().st_size
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * stored):
        raise InputError(
            f"{path} would expand from {stored:,} to {expanded_bytes:,} bytes. The limit is 1 GiB or {MAX_EXPANSION} "
            "times the file's size, whichever is more. If the file is sound, save it without compression."
        )


@contextmanager
def opened_archive(path: Path) -> Iterator[ZipFile]:
    """A zip file that is within the limit."""
    with ZipFile(path) as archive:
        # Python stops inflating a member at its declared size, but has no such stop for bzip2 or LZMA.
        if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in archive.infolist()):
            raise InputError(f"{path} was recompressed by another program. Use the file as NumPy or PyTorch wrote it.")
        check_expansion(path, sum(member.file_size for member in archive.infolist()))
        yield archive
