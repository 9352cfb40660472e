"""One attack's result in a run's folder: a file for each chunk, and a record once they are all there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from advbench.base.storage import read_tensor_record, read_tensors, write_record, write_tensors
from advbench.evaluation.chunks import Outcome
from advbench.evaluation.judge import Verdicts
from advbench.results.run_files import checksum
from advbench.results.run_folder import RunFolder, now


@dataclass(frozen=True)
class StoredResult:
    run: RunFolder
    name: str

    def rounds(self, rows: range) -> list[frozenset[str]]:
        """The flags that each finished round on a chunk ended with. An escalating attack may take several."""
        if not (path := self.run.chunk_path(self.name, rows.start)).exists():
            return []
        record = read_tensor_record(path)
        return [frozenset(flags) for flags in (*record["earlier_flags"], record["flags"])]

    def read(self, rows: range, *, images: bool = True) -> Outcome | None:
        """A chunk, if it is done. Without `images`, its verdicts hold an empty tensor in their place."""
        if not (path := self.run.chunk_path(self.name, rows.start)).exists():
            return None
        tensors, record = read_tensors(path, without="" if images else "images")
        verdicts = Verdicts(**{"images": tensors["scores"][:0], **tensors})
        return Outcome(verdicts, frozenset(record["flags"]), record["passes"], record["seconds"])

    def write(self, rows: range, outcome: Outcome, earlier: Sequence[frozenset[str]] = ()) -> None:
        record = {"flags": sorted(outcome.flags), "passes": outcome.passes, "seconds": outcome.seconds}
        rounds = {"earlier_flags": [sorted(flags) for flags in earlier]}
        write_tensors(self.run.chunk_path(self.name, rows.start), outcome.verdicts._asdict(), record | rounds)

    def finish(self, description: dict[str, Any], whole: Outcome) -> None:
        verdicts = whole.verdicts
        record = {
            **description,
            "created": now(),
            "flags": sorted(whole.reported_flags),
            "passes": whole.passes,
            "seconds": whole.seconds,
            "scores": [int(score) if score.is_integer() else score for score in verdicts.scores.tolist()],
            # A deterministic model's scores already order its candidates.
            "selection": verdicts.selection.round(decimals=7).tolist() if "randomized" in whole.flags else None,
            "predictions": verdicts.predictions.tolist(),
            "checksums": {path.name: checksum(path) for path in self.run.chunk_paths(self.name)},
        }
        write_record(self.run.result_path(self.name), record)
