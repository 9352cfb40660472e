"""A run's folder. docs/formats.md describes the files."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from advbench.base.storage import locked, read_record, write_bytes, write_record

CLEAN = "clean"
IDENTIFYING_FIELDS = ("defense", "options", "arch", "recipe", "dataset", "norm", "eps", "seed", "n")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def keep_images_out_of_git(out: Path) -> None:
    """Stored images are copies of the test set, which may be private."""
    if not (path := out / "runs" / ".gitignore").exists():
        write_bytes(path, b"/*/images/\n/.locks/\n")


@dataclass(frozen=True)
class RunFolder:
    """Everything on record for one model, test set, threat and seed."""

    path: Path

    @classmethod
    def all_in(cls, out: Path) -> list["RunFolder"]:
        return [cls(record.parent) for record in sorted((out / "runs").glob("*/run.json"))]

    @property
    def name(self) -> str:
        return self.path.name

    def locked(self, part: str) -> AbstractContextManager[None]:
        """A lock on one result, or on "run". Lock files stay outside the folder, which people copy and publish."""
        return locked(self.path.parent / ".locks" / f"{self.name}.{part}")

    @property
    def record_path(self) -> Path:
        return self.path / "run.json"

    @cached_property
    def record(self) -> dict[str, Any]:
        return read_record(self.record_path)

    @property
    def model_path(self) -> Path:
        return self.path / "model"

    @property
    def withdrawal_path(self) -> Path:
        return self.path / "withdrawn.json"

    @property
    def is_listed(self) -> bool:
        return not self.withdrawal_path.exists()

    @property
    def merge_path(self) -> Path:
        return self.path / "merged.json"

    @property
    def counts(self) -> bool:
        """Whether its breaks count for other rows. Only a stranger's run that was withdrawn here is not believed."""
        return self.is_listed or not self.merge_path.exists() or bool(read_record(self.merge_path).get("counts"))

    @property
    def provenance_path(self) -> Path:
        return self.path / "provenance.json"

    def provenance(self) -> dict[str, Any]:
        """The `method` that last led to this model, and the `origins` of the commands that ran it."""
        return read_record(self.provenance_path) if self.provenance_path.exists() else {}

    @property
    def shared_model_key(self) -> str:
        """Other code that proved to give the same outputs has the same one."""
        return str(self.provenance().get("model") or self.record["model_key"])

    def add_provenance(self, **fields: Any) -> None:
        with self.locked("provenance"):
            if (known := self.provenance()) | fields != known:
                write_record(self.provenance_path, known | fields)

    def mark(self, work: str) -> Path:
        """An empty file that says some check need not be repeated. Deleting it only costs time."""
        return self.path.parent / ".locks" / f"{self.name}.{work}.done"

    def result_path(self, result: str) -> Path:
        return self.path / "results" / f"{result}.json"

    def results(self) -> dict[str, dict[str, Any]]:
        """Every finished result by name, the clean one included."""
        return {path.stem: read_record(path) for path in sorted((self.path / "results").glob("[!.]*.json"))}

    def suites(self) -> dict[str, dict[str, Any]]:
        return {path.stem: read_record(path) for path in sorted((self.path / "suites").glob("[!.]*.json"))}

    def write_suite(self, name: str, record: dict[str, Any]) -> None:
        # Writing it again would have the run's rows derived again.
        if not (path := self.path / "suites" / f"{name}.json").exists() or read_record(path) != record:
            write_record(path, record)

    def chunk_path(self, result: str, start: int) -> Path:
        return self.path / "images" / result / f"{start:08d}.safetensors"

    def chunk_paths(self, result: str) -> list[Path]:
        return sorted((self.path / "images" / result).glob("[!.]*.safetensors"))
