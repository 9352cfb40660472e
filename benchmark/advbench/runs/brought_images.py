"""Judge images that no attack of this run proposed: a critic's, or those on record for the same weights."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from advbench.evaluation.chunks import Outcome, merged
from advbench.evaluation.evaluator import Evaluator
from advbench.results.run_folder import RunFolder
from advbench.results.stored_result import StoredResult
from advbench.runs.compaction import compacted
from advbench.threats.threat import Threat

Propose = Callable[[range, Tensor], tuple[Tensor, Tensor]]
"""Given a chunk's rows and originals, it returns places within the chunk, and an admissible image for each."""


class Brought:
    def __init__(
        self, evaluator: Evaluator, threat: Threat, chunks: Iterable[range], propose: Propose, seed: int | None = None
    ) -> None:
        self.chunks = {}
        for rows in chunks:
            began, passes = time.perf_counter(), evaluator.meter.passes
            held, labels, randomness = unattacked = evaluator.unattacked(rows, seed)
            places, candidates = (each.to(evaluator.device) for each in propose(rows, held.images))
            if len(places):
                with evaluator.running():
                    held = evaluator.judge.challenge(held, places, candidates, labels, randomness)
            spent = evaluator.meter.passes - passes, time.perf_counter() - began
            outcome = Outcome(held, frozenset(evaluator.target.flags), *spent)
            self.chunks[rows] = compacted(outcome, evaluator, threat, unattacked)
        self.whole = merged([outcome for outcome, _ in self.chunks.values()])
        verdicts = self.whole.verdicts
        selection = verdicts.selection.round(decimals=7).cpu().numpy() if evaluator.judge.model.randomized else None
        self.result: dict[str, Any] = {"scores": verdicts.scores.cpu().numpy(), "selection": selection}

    def record(self, run: RunFolder, name: str, description: dict[str, Any]) -> None:
        with run.locked(name):
            if not run.result_path(name).exists():
                for rows, chunk in self.chunks.items():
                    StoredResult(run, name).write(rows, *chunk)
                fixed = {"view": "", "version": "1", "ranks": False, "black_box": False, "tuned": False}
                StoredResult(run, name).finish(fixed | description, self.whole)
