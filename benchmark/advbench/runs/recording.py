"""The work on one experiment's model at one radius. Every chunk goes on record as soon as it is judged."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, cached_property

from advbench.base.digests import digest
from advbench.base.hardware import describe_machine
from advbench.base.options import option_values
from advbench.base.progress import say
from advbench.base.storage import read_record, slug, write_record
from advbench.data.corruptions import CorruptedImages
from advbench.evaluation.attack import Search
from advbench.evaluation.chunks import chunks_of, merged
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.judge import JUDGE_VERSION, SCORING_DRAWS, SELECTION_DRAWS
from advbench.evaluation.target import Target
from advbench.models.fingerprint import code_digest
from advbench.models.gradients import GRADIENT_FAULTS
from advbench.plugins.versions import edits_of, version_of
from advbench.results.run_folder import CLEAN, RunFolder, now
from advbench.results.stored_result import StoredResult
from advbench.runs.behaviour import image_keys
from advbench.runs.compaction import OnDisk
from advbench.runs.completion import Job, Outline, Pending
from advbench.runs.driver import ChunkAttack
from advbench.runs.experiment import Experiment
from advbench.runs.keys import describe_run, name_result, search_options
from advbench.runs.known_breaks import try_known_breaks
from advbench.threats.threat import Threat
from advbench.training.checkpoint import copy_trained


class Recording:
    """`smaller` is the same experiment at the next smaller radius, whose breaks are breaks here too.

    A union attacks nothing itself, and takes the results of its `members`.
    """

    def __init__(self, experiment: Experiment, threat: Threat) -> None:
        self.experiment, self.threat, self.model = experiment, threat, experiment.model
        place = experiment.threats.index(threat) if threat in experiment.threats else 0
        self.smaller = Recording(experiment, experiment.threats[place - 1]) if place else None
        self.members = [Recording(experiment, each) for each in threat.members if each != threat]
        self.identity = describe_run(experiment, threat)
        self.key = digest(
            self.identity, experiment.behaviour.key, experiment.test_set.digest, JUDGE_VERSION, *edits_of(threat)
        )
        self.out = experiment.workspace.out
        self.folder = RunFolder(self.out / "runs" / f"{slug(self.identity['defense'])}-{self.key[:12]}")
        self.result_name: Callable[[Search], str] = cache(self._result_name)
        self._surrogate: Callable[[Search], Target | None] = cache(self._surrogate_target)

    @classmethod
    def at(cls, experiment: Experiment, place: int) -> "Recording":
        return cls(experiment, experiment.recorded_threats[place])

    @cached_property
    def evaluator(self) -> Evaluator:
        if self.folder.record_path.exists():
            return self.experiment.evaluator(speedups=self.folder.record["speedups"])
        return self.experiment.evaluator()

    def _result_name(self, search: Search) -> str:
        started_from = "+".join(each.result_name(search) for each in (self.smaller, *self.members) if each) or None
        return name_result(self.experiment, self.folder, self.key, search, started_from)

    def _surrogate_target(self, search: Search) -> Target | None:
        surrogate = self.experiment.surrogate(search)
        return self.evaluator.surrogate(surrogate.module) if surrogate else None

    def outline(self) -> Outline:
        """Put the run itself on record, and say what results its suite consists of."""
        with self.folder.locked("run"):
            if self.model.folder:
                copy_trained(self.model.folder, self.folder.model_path)
            if not self.folder.result_path(CLEAN).exists():
                self._record_clean()
            if not self.folder.record_path.exists():
                self._record_run()
        self.folder.add_provenance(method=self._method(), model=self.experiment.behaviour.shared)
        if not self.experiment.corrupt:
            try_known_breaks(self.out, self.folder, self.threat, self.model.key, lambda: self.evaluator)
        searches = self.experiment.searches
        options = {option for search in searches.values() for option in search_options(self.experiment, search)}
        columns = {column: self._pending(search) for column, search in searches.items()}
        return Outline(self.folder.path, columns, sorted(options))

    def _method(self) -> str:
        """What the seeds of a line have in common. It is empty for a model that is a method of its own."""
        experiment = self.experiment
        trained = self.model.training.get("method") if experiment.request.model else experiment.training.method
        return digest(trained, code_digest(*filter(None, [experiment.wrapper]))) if trained else ""

    def _record_clean(self) -> None:
        test_set, chunks, keys = self.experiment.test_set, [], ""
        for rows in chunks_of(test_set):
            keys += image_keys((outcome := self.evaluator.clean(rows)).verdicts.images)
            chunks.append(outcome.without_images())
        # A few originals, for a published page to show beside the adversarial images.
        shown = min(len(test_set), 64, max(8, 2**20 // math.prod(test_set.shape)))
        stored = StoredResult(self.folder, CLEAN)
        stored.write(range(shown), self.evaluator.clean(range(shown)))
        stored.finish({"attack": CLEAN, "keys": keys}, merged(chunks))

    def _overlap(self) -> list[str]:
        """The published data sets have had their check, and reading their training images takes seconds."""
        experiment = self.experiment
        if experiment.dataset.public or not (training_set := experiment.training_set):
            return []
        if repeats := experiment.test_images.repeats(training_set):
            say(f"{repeats:,} of the {len(experiment.test_images):,} test images are in the training set too.")
        return ["test-in-training"] * bool(repeats)

    def _record_run(self) -> None:
        experiment, model = self.experiment, self.model
        record = {
            **self.identity,
            "created": now(),
            "parameters": sum(weight.numel() for weight in model.module.parameters()),
            "train_seconds": model.training.get("seconds"),
            "flags": [*model.training.get("flags", []), *self._overlap()],
            "training_key": model.training.get("key"),
            "model_key": experiment.behaviour.key,
            "code_key": model.key,
            "threat_key": next(iter(edits_of(self.threat)), None),
            "goal": experiment.goal.record,
            "history": model.training.get("history", []),
            "weights": model.weights,
            "images": experiment.test_set.digest,
            "judge": {"version": JUDGE_VERSION, "selection_draws": SELECTION_DRAWS, "scoring_draws": SCORING_DRAWS},
            "speedups": self.evaluator.speedups,
            "machine": describe_machine(experiment.device),
            "request": asdict(experiment.explicit_request.anywhere()),
            "public_data": experiment.dataset.public,
            "class_names": list(experiment.dataset.class_names),
            "labels": experiment.test_set.labels.tolist(),
        }
        if isinstance(test_set := experiment.test_set, CorruptedImages):
            record |= {"corruptions": test_set.record, "flags": [*record["flags"], *test_set.corruptions.flags]}
        write_record(self.folder.record_path, record)

    @cached_property
    def _is_masked(self) -> bool:
        return not GRADIENT_FAULTS.isdisjoint(read_record(self.folder.result_path(CLEAN))["flags"])

    def _pending(self, search: Search) -> Pending | None:
        name, attack = self.result_name(search), search.attack
        if not self.folder.result_path(name).exists() and not self.evaluator.applies(
            search, self.threat, self._surrogate(search)
        ):
            return None
        description = {
            "attack": attack.name,
            "about": (type(attack).__doc__ or "").strip().partition("\n")[0],
            "view": search.view,
            "options": option_values(attack),
            "version": version_of(attack),
            "ranks": attack.ranks
            and not search.view
            and (attack.escalates or not self._is_masked)
            and (attack.follows_goal or not self.experiment.goal.record),
            "black_box": attack.black_box,
            "tuned": bool(search.options),
            "code_key": self.model.key,
            "machine": describe_machine(self.experiment.device),
        }
        return Pending(name, description)

    def _store(self, result: str, evaluator: Evaluator) -> OnDisk:
        return OnDisk(StoredResult(self.folder, result), evaluator, self.threat)

    def attack(self, job: Job) -> None:
        search, evaluator = self.experiment.searches[job.column], self.evaluator
        title, store = f"{self.experiment.title}: {search.name}", self._store(job.result, evaluator)
        smaller = self.smaller._store(self.smaller.result_name(search), evaluator) if self.smaller else None
        members = [each._store(each.result_name(search), evaluator) for each in self.members]
        work = ChunkAttack(title, evaluator, search, self.threat, self._surrogate(search), store, smaller, members)
        work(job.flags, job.rounds)
