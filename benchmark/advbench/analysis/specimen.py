"""One model under one threat, as an analysis meets it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from advbench.data.image_set import ImageSet
from advbench.evaluation.attack import Attack, Search
from advbench.evaluation.bench import Bench
from advbench.evaluation.target import Target
from advbench.options import require
from advbench.storage import read_tensors
from advbench.threat import Threat

if TYPE_CHECKING:
    from advbench.api import Report
    from advbench.registry import Registry
    from advbench.runs.experiment import Experiment


@dataclass(frozen=True)
class Specimen:
    """`images` are the test images, and `spare()` gives others, such as the training set, or None.

    `experiment` is None for a model given in memory. Nothing is trained or loaded until the model is used.
    """

    title: str
    threat: Threat
    images: ImageSet
    seed: int
    device: torch.device
    experiment: "Experiment | None"
    spare: Callable[[], ImageSet | None]
    _model: Callable[[], Any]
    _surrogate: Callable[[Search], Any]
    _searches: Mapping[str, Search]
    _registry: "Registry"
    _bench_options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def _bench(self) -> Bench:
        views = self._registry.all("views")
        return Bench(
            self._model(), self.images, self.seed, self.device, views=views, spare=self.spare, **self._bench_options
        )

    @contextmanager
    def running(self) -> Iterator[Target]:
        """The model as attacks meet it, in eval mode. Afterwards its mode and the global random state are as before."""
        with self._bench.running():
            yield self._bench.target.at("precise")

    def report(
        self, attacks: Mapping[str, Attack | tuple[Attack, str]] | None = None, threat: Threat | None = None
    ) -> "Report":
        """Have the judge score these attacks, each perhaps on a view, or else the ones that the user chose."""
        from advbench.api import report_on

        searches = dict(self._searches) if attacks is None else {}
        for name, attack in (attacks or {}).items():
            searches[name] = Search(*attack) if isinstance(attack, tuple) else Search(attack)
        bench = self._bench
        wanting = [search for search in searches.values() if not search.attack.applies(bench.target_of(search))]
        helpers = [model for search in wanting if (model := self._surrogate(search)) is not None]
        require(len(helpers) < 2, "An analysis can run only one transfer attack. Name the attacks with --attack.")
        return report_on(bench, searches, threat or self.threat, bench.surrogate(helpers[0]) if helpers else None)

    @property
    def has_history(self) -> bool:
        return self.experiment is not None and not self.experiment.request.model

    def history(self) -> list[tuple[dict[str, Any], Callable[[], "Specimen"]]]:
        """For each epoch, its line of the training log, and a function that loads the model as it was then.

        Ask before using the model, and one training serves both. A model that came trained has no history.
        """
        from advbench.runs.subject import open_trained

        if not (experiment := self.experiment) or not self.has_history:
            return []
        paths = experiment.training.epoch_weights(self.device, self._registry.all("observers"))

        def loader(place: int) -> Callable[[], Specimen]:
            def load() -> Any:
                module = open_trained(experiment.training.folder, self._registry).module
                module.load_state_dict(read_tensors(paths[place])[0])
                return experiment.wrapper.wrap(module) if experiment.wrapper else module

            return lambda: replace(self, _model=load)

        return [(read_tensors(path)[1], loader(place)) for place, path in enumerate(paths)]
