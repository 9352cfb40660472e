"""A run's folder. docs/formats.md describes the files."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advbench.storage import locked, read_record, read_tensor_record, read_tensors, write_record, write_tensors

if TYPE_CHECKING:
    from advbench.evaluation.bench import Outcome

CLEAN = "clean"
IDENTIFYING_FIELDS = ("defense", "options", "arch", "recipe", "dataset", "norm", "eps", "seed", "n")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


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

    def result_path(self, result: str) -> Path:
        return self.path / "results" / f"{result}.json"

    def results(self) -> dict[str, dict[str, Any]]:
        """Every finished result by name, the clean one included."""
        return {path.stem: read_record(path) for path in sorted((self.path / "results").glob("[!.]*.json"))}

    def suites(self) -> dict[str, dict[str, Any]]:
        return {path.stem: read_record(path) for path in sorted((self.path / "suites").glob("[!.]*.json"))}

    def write_suite(self, name: str, record: dict[str, Any]) -> None:
        write_record(self.path / "suites" / f"{name}.json", record)

    def chunk_path(self, result: str, start: int) -> Path:
        return self.path / "images" / result / f"{start:08d}.safetensors"

    def chunk_paths(self, result: str) -> list[Path]:
        return sorted((self.path / "images" / result).glob("[!.]*.safetensors"))

    def write_chunk(self, result: str, start: int, outcome: "Outcome", earlier: Sequence[frozenset[str]] = ()) -> None:
        """`earlier` holds the flags that each earlier round on this chunk ended with."""
        record = {"flags": sorted(outcome.flags), "passes": outcome.passes, "seconds": outcome.seconds}
        rounds = {"earlier_flags": [sorted(flags) for flags in earlier]}
        write_tensors(self.chunk_path(result, start), outcome.verdicts._asdict(), record | rounds)

    def chunk_rounds(self, result: str, start: int) -> list[frozenset[str]]:
        """The flags that each finished round on a chunk ended with. An escalating attack may take several."""
        if not self.chunk_path(result, start).exists():
            return []
        record = read_tensor_record(self.chunk_path(result, start))
        return [frozenset(flags) for flags in (*record["earlier_flags"], record["flags"])]

    def read_chunk(self, result: str, start: int, *, images: bool = True) -> "Outcome | None":
        """A chunk, if it is done. Without `images`, its verdicts hold an empty tensor in their place."""
        from advbench.evaluation.bench import Outcome
        from advbench.evaluation.judge import Verdicts

        if not self.chunk_path(result, start).exists():
            return None
        tensors, record = read_tensors(self.chunk_path(result, start), without="" if images else "images")
        verdicts = Verdicts(**{"images": tensors["scores"][:0], **tensors})
        return Outcome(verdicts, frozenset(record["flags"]), record["passes"], record["seconds"])

    def write_result(self, result: str, description: dict[str, Any], outcome: "Outcome") -> None:
        from advbench.evaluation.judge import NO_PREDICTION

        verdicts = outcome.verdicts
        unpredicted = {"nan-logits"} if (verdicts.predictions == NO_PREDICTION).any() else set()
        scores = [int(score) if score.is_integer() else score for score in verdicts.scores.tolist()]
        record = {
            **description,
            "created": now(),
            "flags": sorted(outcome.flags | unpredicted),
            "passes": outcome.passes,
            "seconds": outcome.seconds,
            "scores": scores,
            # A deterministic model's scores already order its candidates.
            "selection": verdicts.selection.round(decimals=7).tolist() if "randomized" in outcome.flags else None,
            "predictions": verdicts.predictions.tolist(),
            "checksums": {
                path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in self.chunk_paths(result)
            },
        }
        write_record(self.result_path(result), record)
