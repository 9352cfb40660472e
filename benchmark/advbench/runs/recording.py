"""The work on one experiment's model at one radius. Every chunk goes on record as soon as it is judged."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path

from advbench.evaluation.attack import Search
from advbench.evaluation.bench import Bench, Outcome, chunks_of, continued, merged
from advbench.evaluation.judge import JUDGE_VERSION, SCORING_DRAWS, SELECTION_DRAWS
from advbench.evaluation.target import Target
from advbench.hardware import describe_machine
from advbench.identity import code_digest, digest, tensor_digest
from advbench.options import option_values
from advbench.progress import tracking
from advbench.records import CLEAN, RunFolder, now
from advbench.runs.completion import Job, Outline, Pending, complete
from advbench.runs.experiment import Experiment
from advbench.runs.keys import describe_run, name_result, search_options
from advbench.storage import slug, write_record
from advbench.threat import Threat
from advbench.training.checkpoint import copy_trained


class Recording:
    """`smaller` is the same experiment at the next smaller radius, whose breaks are breaks here too."""

    def __init__(self, experiment: Experiment, threat: Threat, smaller: "Recording | None" = None) -> None:
        self.experiment, self.threat, self.smaller, self.subject = experiment, threat, smaller, experiment.subject
        self.identity = describe_run(experiment, threat)
        self.key = digest(self.identity, self.subject.key, experiment.test_set.digest, JUDGE_VERSION)
        out = Path(experiment.request.out).expanduser()
        self.folder = RunFolder(out / "runs" / f"{slug(self.subject.name)}-{self.key[:12]}")
        self.result_name: Callable[[Search], str] = cache(self._result_name)
        self._surrogate: Callable[[Search], Target | None] = cache(self._surrogate_target)

    @classmethod
    def in_sweep(cls, experiment: Experiment, threat: Threat) -> "Recording":
        """The recording at one of the experiment's radii, which builds on those at the smaller ones."""
        place = experiment.threats.index(threat)
        return cls(experiment, threat, cls.in_sweep(experiment, experiment.threats[place - 1]) if place else None)

    @cached_property
    def bench(self) -> Bench:
        if self.folder.record_path.exists():
            return self.experiment.bench(speedups=self.folder.record["speedups"])
        return self.experiment.bench()

    def _result_name(self, search: Search) -> str:
        started_from = self.smaller.result_name(search) if self.smaller else None
        return name_result(self.experiment, self.key, search, started_from)

    def _surrogate_target(self, search: Search) -> Target | None:
        surrogate = self.experiment.surrogate(search)
        return self.bench.surrogate(surrogate.module) if surrogate else None

    def complete(self) -> str:
        """Do here whatever the suite still lacks, and return the name of its record."""
        return complete(self.experiment, self.outline(), self.attack)

    def outline(self) -> Outline:
        """Put the run itself on record, and say what results its suite consists of."""
        with self.folder.locked("run"):
            if self.subject.folder:
                copy_trained(self.subject.folder, self.folder.model_path)
            if not self.folder.result_path(CLEAN).exists():
                self._record_clean()
            if not self.folder.record_path.exists():
                self._record_run()
        searches = self.experiment.searches
        options = {option for search in searches.values() for option in search_options(self.experiment, search)}
        columns = {column: self._pending(search) for column, search in searches.items()}
        return Outline(self.folder.path, columns, sorted(options))

    def _record_clean(self) -> None:
        test_set = self.experiment.test_set
        chunks = [_without_images(self.bench.clean(rows)) for rows in chunks_of(test_set)]
        # A few originals, for a published page to show beside the adversarial images.
        shown = min(len(test_set), 64, max(8, 2**20 // math.prod(test_set.shape)))
        self.folder.write_chunk(CLEAN, 0, self.bench.clean(range(shown)))
        self.folder.write_result(CLEAN, {"attack": CLEAN}, merged(chunks))

    def _record_run(self) -> None:
        experiment, subject = self.experiment, self.subject
        record = {
            **self.identity,
            "created": now(),
            "parameters": sum(weight.numel() for weight in subject.module.parameters()),
            "train_seconds": subject.training.get("seconds"),
            "flags": subject.training.get("flags", []),
            "training_key": subject.training.get("key"),
            "model_key": subject.key,
            "weights": tensor_digest(subject.module.state_dict()),
            "images": experiment.test_set.digest,
            "judge": {"version": JUDGE_VERSION, "selection_draws": SELECTION_DRAWS, "scoring_draws": SCORING_DRAWS},
            "speedups": self.bench.speedups,
            "machine": describe_machine(experiment.device),
            "request": asdict(experiment.explicit_request.anywhere()),
            "class_names": list(experiment.dataset.class_names),
            "labels": experiment.test_set.labels.tolist(),
        }
        write_record(self.folder.record_path, record)

    def _pending(self, search: Search) -> Pending | None:
        name, attack = self.result_name(search), search.attack
        if not self.folder.result_path(name).exists() and not attack.applies(
            self.bench.target_of(search, self._surrogate(search))
        ):
            return None
        description = {
            "attack": attack.name,
            "view": search.view,
            "options": option_values(attack),
            "version": f"{attack.version}-{code_digest(attack)[:8]}",
            "ranks": attack.ranks and not search.view,
            "machine": describe_machine(self.experiment.device),
        }
        return Pending(name, description)

    def attack(self, job: Job) -> None:
        search, count = self.experiment.searches[job.column], len(self.experiment.test_set)
        with tracking(f"{self.experiment.title}: {search.name}") as show:
            for rows, number in job.rounds.items():

                def progress(fraction: float, rows: range = rows) -> None:
                    show((rows.start + fraction * len(rows)) / count)

                earlier = self.folder.chunk_rounds(job.result, rows.start)
                if len(earlier) == number:
                    progress(0)
                    outcome = self.attack_chunk(search, rows, job.flags, progress)
                    self.folder.write_chunk(job.result, rows.start, outcome, earlier)

    def attack_chunk(
        self, search: Search, rows: range, flags: frozenset[str], progress: Callable[[float], None]
    ) -> Outcome:
        # A model's draws may depend on the batch, so a resumed run scores clean images in the first run's batches.
        for whole in chunks_of(self.experiment.test_set):
            if whole.start < rows.stop and rows.start < whole.stop:
                self.bench.clean(whole)
        before = start = self.folder.read_chunk(self.result_name(search), rows.start)
        if before is None and self.smaller:
            start = self.smaller.folder.read_chunk(self.smaller.result_name(search), rows.start)
        outcome = self.bench.attack(
            search,
            self.threat,
            rows,
            flags=flags | (before.flags if before else frozenset()),
            earlier=start.verdicts.images if start else None,
            surrogate=self._surrogate(search),
            progress=progress,
        )
        return continued(before, outcome)


def _without_images(outcome: Outcome) -> Outcome:
    return replace(outcome, verdicts=outcome.verdicts._replace(images=outcome.verdicts.scores[:0]))
