"""Attack one experiment's model at one radius, and put every chunk on record as soon as it is judged."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from advbench.evaluation.attack import Search
from advbench.evaluation.bench import Bench, Outcome, chunks_of, continued, merged, sweep
from advbench.evaluation.judge import JUDGE_VERSION, SCORING_DRAWS, SELECTION_DRAWS
from advbench.hardware import describe_machine
from advbench.identity import code_digest, digest, tensor_digest
from advbench.options import format_eps, option_values
from advbench.progress import tracking
from advbench.records import CLEAN, IDENTIFYING_FIELDS, RunFolder, now
from advbench.runs.experiment import Experiment
from advbench.runs.subject import Subject
from advbench.storage import locked, read_record, slug, write_record
from advbench.threat import Threat
from advbench.training.checkpoint import copy_trained

SUPERSEDED = "superseded"


class Recording:
    """`smaller` is the same experiment at the next smaller radius, whose breaks are breaks here too."""

    def __init__(self, experiment: Experiment, threat: Threat, smaller: "Recording | None" = None) -> None:
        self.experiment, self.threat, self.smaller = experiment, threat, smaller
        self.subject = subject = experiment.subject
        recipe = subject.training.get("recipe", [])
        trained_at = Threat(**subject.training["threat"]) if subject.training else threat
        if trained_at != threat:
            norm = "" if trained_at.norm == threat.norm else f"{trained_at.norm}:"
            recipe = [*recipe, f"train_eps={norm}{format_eps(trained_at.eps)}"]
        if subject.training.get("seed", experiment.seed) != experiment.seed:
            recipe = [*recipe, f"train_seed={subject.training['seed']}"]
        self.identity = {
            "defense": subject.name,
            "options": " ".join(subject.options),
            "arch": subject.arch,
            "recipe": " ".join(recipe),
            "dataset": experiment.dataset.name,
            **asdict(threat),
            "seed": experiment.seed,
            "n": len(experiment.test_set),
        }
        self.key = digest(self.identity, subject.key, experiment.test_set.digest, JUDGE_VERSION)
        self.folder = RunFolder(Path(experiment.request.out) / "runs" / f"{slug(subject.name)}-{self.key[:12]}")
        self._surrogates: dict[Search, Subject | None] = {}

    @cached_property
    def bench(self) -> Bench:
        if self.folder.record_path.exists():
            return self.experiment.bench(speedups=self.folder.record["speedups"])
        return self.experiment.bench()

    def complete(self) -> str:
        """Do whatever the suite still lacks, and return the name of its record."""
        searches = self.experiment.searches
        with locked(self.folder.path):
            self._begin()
            columns = {column: self._result(search) for column, search in searches.items()}
            options = sorted({option for search in searches.values() for option in self._options(search)})
            name = f"{slug(self.experiment.suite)}-{digest(list(columns), options)[:8]}"
            command = self.experiment.request.command()
            self.folder.write_suite(
                name, {"suite": self.experiment.suite, "columns": columns, "options": options, "command": command}
            )
            self._supersede()
        return name

    def _begin(self) -> None:
        experiment, subject, bench = self.experiment, self.subject, self.bench
        if subject.folder:
            copy_trained(subject.folder, self.folder.model_path)
        if not self.folder.result_path(CLEAN).exists():
            chunks = [_without_images(bench.clean(rows)) for rows in chunks_of(experiment.test_set, 1000)]
            self.folder.write_result(CLEAN, {"attack": CLEAN}, merged(chunks))
        if not self.folder.record_path.exists():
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
                "speedups": bench.speedups,
                "machine": describe_machine(experiment.device),
                "request": asdict(replace(experiment.request, out=".", device="", batch_size=None)),
                "labels": experiment.test_set.labels.tolist(),
            }
            write_record(self.folder.record_path, record)

    def _surrogate(self, search: Search) -> Subject | None:
        if search not in self._surrogates:
            self._surrogates[search] = self.experiment.surrogate(search)
        return self._surrogates[search]

    def _options(self, search: Search) -> list[str]:
        """What sets this search apart from the one that its column is named after."""
        surrogate, spec = self._surrogate(search), self.experiment.request.surrogate
        if surrogate and (spec or surrogate.arch != search.attack.surrogate):
            return [
                *search.options,
                f"surrogate={spec}" if spec else f"{search.attack.name}.surrogate={surrogate.arch}",
            ]
        return search.options

    def result_name(self, search: Search) -> str:
        attack, surrogate = search.attack, self._surrogate(search)
        fitting = [view for view in self.experiment.registry.all("views") if _fits(view.of, self.subject)]
        spare = self.experiment.spare if attack.needs_spare else None
        key = digest(
            self.key,
            [search.name, attack.version, code_digest(attack), option_values(attack)],
            [[(view.name, view.searched) for view in fitting], code_digest(*(view.build for view in fitting))],
            [surrogate and surrogate.key, spare and spare.digest, self.smaller and self.smaller.result_name(search)],
        )
        return f"{slug(search.name)}-{key[:12]}"

    def _target(self, search: Search) -> Any:
        surrogate = self._surrogate(search)
        return surrogate and self.bench.surrogate(surrogate.module)

    def _result(self, search: Search) -> str | None:
        name, attack = self.result_name(search), search.attack
        if self.folder.result_path(name).exists():
            return name
        if not attack.applies(self.bench.target_of(search, self._target(search))):
            return None
        chunks, count = chunks_of(self.experiment.test_set, attack.chunk_size), len(self.experiment.test_set)

        def solve(wanted: Sequence[range], flags: frozenset[str]) -> list[frozenset[str]]:
            for rows in wanted:

                def progress(fraction: float, rows: range = rows) -> None:
                    show((rows.start + fraction * len(rows)) / count)

                done = self.folder.read_chunk(name, rows.start, images=False)
                if done is None or not flags <= done.flags:
                    progress(0)
                    self.folder.write_chunk(name, rows.start, self.attack_chunk(search, rows, flags, progress))
            return [self._chunk(name, rows).flags for rows in wanted]

        with tracking(f"{self.experiment.title}: {search.name}") as show:
            sweep(attack, chunks, solve)
        description = {
            "attack": attack.name,
            "view": search.view,
            "options": option_values(attack),
            "version": f"{attack.version}-{code_digest(attack)[:8]}",
            "ranks": attack.ranks and not search.view,
            "machine": describe_machine(self.experiment.device),
        }
        self.folder.write_result(name, description, merged([self._chunk(name, rows) for rows in chunks]))
        return name

    def _chunk(self, name: str, rows: range) -> Outcome:
        chunk = self.folder.read_chunk(name, rows.start, images=False)
        assert chunk is not None
        return chunk

    def attack_chunk(
        self, search: Search, rows: range, flags: frozenset[str], progress: Callable[[float], None]
    ) -> Outcome:
        before = start = self.folder.read_chunk(self.result_name(search), rows.start)
        if before is None and self.smaller:
            start = self.smaller.folder.read_chunk(self.smaller.result_name(search), rows.start)
        outcome = self.bench.attack(
            search,
            self.threat,
            rows,
            flags=flags | (before.flags if before else frozenset()),
            earlier=start.verdicts.images if start else None,
            surrogate=self._target(search),
            progress=progress,
        )
        return continued(before, outcome)

    def _supersede(self) -> None:
        """Once code or weights change under the same name, the board shows the new run. The old records stay."""
        own = self.folder.withdrawal_path
        if own.exists() and read_record(own)["reason"] == SUPERSEDED:
            own.unlink()
        for path in self.folder.path.parent.glob(f"{slug(self.subject.name)}-*/run.json"):
            other = RunFolder(path.parent)
            same = all(other.record[field] == self.identity[field] for field in IDENTIFYING_FIELDS)
            same_source = all(
                other.record["request"][field] == getattr(self.experiment.request, field)
                for field in ("model", "dataset")
            )
            if other.name != self.folder.name and same and same_source and not other.withdrawal_path.exists():
                write_record(other.withdrawal_path, {"reason": SUPERSEDED, "by": self.folder.name, "created": now()})


def _fits(kind: type, subject: Subject) -> bool:
    return any(isinstance(module, kind) for module in subject.module.modules())


def _without_images(outcome: Outcome) -> Outcome:
    return replace(outcome, verdicts=outcome.verdicts._replace(images=outcome.verdicts.scores[:0]))
