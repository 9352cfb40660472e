"""Files that appear whole or not at all, and that carry a format version."""

import errno
import glob
import json
import os
import re
import tomllib
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from advbench.base.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 2
_SECONDS_OF_SILENT_WAITING = 3
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def user_folder(variable: str, name: str) -> Path:
    if os.environ.get(variable):
        return Path(os.environ[variable]).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("advbench") / name


def data_folder() -> Path:
    return user_folder("ADVBENCH_DATA", "data")


def cache_folder() -> Path:
    return user_folder("ADVBENCH_CACHE", "models")


def slug(text: str) -> str:
    """A part of a file name that is safe on every platform, whatever the user's text holds."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-.")[:60] or "unnamed"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        try:
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        except FileNotFoundError:
            # Another process wrote the same file meanwhile, and cleared this scratch file away. Its version stands.
            if not path.exists():
                raise
    except OSError as error:
        if error.errno in _OUT_OF_SPACE:
            remedy = "Make room and run the same command again"
            raise OSError(error.errno, f"{error.strerror}: {path} is left as it was. {remedy}.") from None
        raise
    finally:
        scratch.unlink(missing_ok=True)
    # A killed process leaves its scratch file, and whoever redoes its work ends up here.
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
        with suppress(OSError):
            leftover.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """A lock on `path` between processes. The system releases it when its holder dies."""
    from advbench.base.progress import say

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=_SECONDS_OF_SILENT_WAITING)
    except Timeout:
        say(f"Waiting for another run, which is working on {path.name}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def check_version(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so advbench did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this advbench reads up to {FORMAT_VERSION}. Upgrade advbench."
        )


def _stamped(record: Mapping[str, Any]) -> str:
    fields = {"format_version": FORMAT_VERSION, **record}.items()
    lines = [f" {json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in fields]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({error}). Restore it, or delete it and run again.")


def _unstamped(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except ValueError as error:
        raise _damaged(path, error) from None
    check_version(record.pop("format_version", None) if isinstance(record, dict) else None, path)
    return record


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_bytes(path, _stamped(record).encode())


def read_record(path: Path) -> dict[str, Any]:
    return _unstamped(path.read_bytes(), path)


def read_toml(path: Path) -> dict[str, Any]:
    """A file that a person wrote."""
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as TOML in UTF-8: {error}") from None


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], record: Mapping[str, Any]) -> None:
    from safetensors.torch import save

    # Cloned because safetensors refuses tied weights.
    separate = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_bytes(path, save(separate, {"advbench": _stamped(record)}))


@contextmanager
def opened_tensors(path: Path, framework: str = "pt") -> Iterator[tuple[Any, dict[str, Any]]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework) as file:
            yield file, _unstamped((file.metadata() or {}).get("advbench", "{}"), path)
    except SafetensorError as error:
        raise _damaged(path, error) from None


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """The tensors, and the record that was written with them."""
    with opened_tensors(path) as (file, record):
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, record


def read_tensor_record(path: Path) -> dict[str, Any]:
    with opened_tensors(path) as (_, record):
        return record
