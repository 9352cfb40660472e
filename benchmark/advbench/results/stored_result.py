"""One attack's result in a run's folder: a file for each chunk, and a record once they are all there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advbench.base.errors import InputError
from advbench.base.storage import opened_tensors, read_tensor_record, write_record, write_tensors
from advbench.data.image_set import ImageSet, as_bytes_if_exact
from advbench.evaluation.chunks import Outcome
from advbench.evaluation.judge import Verdicts
from advbench.results.run_files import checksum
from advbench.results.run_folder import RunFolder, now
from advbench.results.stored_images import Changes, stored_images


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

    def read(self, rows: range, originals: Tensor | None = None) -> Outcome | None:
        """A chunk, if it is done. Without its `originals`, the verdicts hold an empty tensor in place of images."""
        if not (path := self.run.chunk_path(self.name, rows.start)).exists():
            return None
        with opened_tensors(path) as (file, record):
            columns = [file.get_tensor(name) for name in Verdicts._fields[1:]]
        images = columns[0][:0] if originals is None else torch.from_numpy(stored_images(path, originals.cpu().numpy()))
        spent = record["passes"], record["seconds"], Counter[str](record.get("found_by"))
        return Outcome(Verdicts(images, *columns), frozenset(record["flags"]), *spent)

    def chunks(self, count: int) -> Iterator[range]:
        """The rows of each chunk in turn, up to the first `count` images."""
        start = 0
        while start < count:
            if (chunk := self.read(range(start, count))) is None or not len(chunk.verdicts.scores):
                path = self.run.chunk_path(self.name, start)
                raise InputError(f"{path} is missing or empty, so the images from {start} on are not on record.")
            yield range(start, start := min(count, start + len(chunk.verdicts.scores)))

    def images(self, rows: range, test_set: ImageSet) -> Tensor:
        """Those of the chunk that starts where `rows` do."""
        path = self.run.chunk_path(self.name, rows.start)
        return torch.from_numpy(stored_images(path, test_set.batch(rows)[0].cpu().numpy()))

    def write(
        self, rows: range, outcome: Outcome, changes: Changes | None = None, earlier: Sequence[frozenset[str]] = ()
    ) -> None:
        """Without `changes`, the images are kept whole."""
        record = {"flags": sorted(outcome.flags), "passes": outcome.passes, "seconds": outcome.seconds}
        record["found_by"] = dict(outcome.found_by)
        tensors = outcome.verdicts._asdict()
        if changes:
            del tensors["images"]
            tensors |= {name: torch.from_numpy(values) for name, values in changes.packed().items()}
        else:
            tensors["images"] = as_bytes_if_exact(tensors["images"])
        rounds = {"earlier_flags": [sorted(flags) for flags in earlier]}
        write_tensors(self.run.chunk_path(self.name, rows.start), tensors, record | rounds)

    def _sizes(self) -> list[float] | None:
        sizes: list[float] = []
        for path in self.run.chunk_paths(self.name):
            with opened_tensors(path) as (file, _):
                if "sizes" not in list(file.keys()):
                    return None
                sizes += file.get_tensor("sizes").tolist()
        return [float(f"{size:.7g}") or 0 for size in sizes]

    def finish(self, description: dict[str, Any], whole: Outcome) -> None:
        verdicts = whole.verdicts
        record = {
            **description,
            "created": now(),
            "flags": sorted(whole.reported_flags),
            "passes": whole.passes,
            "seconds": whole.seconds,
            "found_by": dict(whole.found_by.most_common()),
            "scores": [int(score) if score.is_integer() else score for score in verdicts.scores.tolist()],
            # A deterministic model's scores already order its candidates.
            "selection": verdicts.selection.round(decimals=7).tolist() if "randomized" in whole.flags else None,
            "predictions": verdicts.predictions.tolist(),
            "sizes": self._sizes(),
            "checksums": {path.name: checksum(path) for path in self.run.chunk_paths(self.name)},
        }
        write_record(self.run.result_path(self.name), record)
