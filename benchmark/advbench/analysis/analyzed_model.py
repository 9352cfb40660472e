"""One model under one threat, as an analysis meets it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from advbench.base.errors import require
from advbench.base.storage import read_tensors
from advbench.data.image_set import ImageSet
from advbench.evaluation.attack import Attack, Search
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.target import Target
from advbench.runs.evaluate import Report, report_on
from advbench.runs.experiment import Experiment
from advbench.runs.model_under_test import open_trained
from advbench.threats.threat import Threat


@dataclass(frozen=True)
class AnalyzedModel:
    """`images` are the test images, and `held_out()` gives others, such as the training set, or None.

    `experiment` is None for a model given in memory. Nothing is trained or loaded until the model is used.
    """

    title: str
    threat: Threat
    images: ImageSet
    seed: int
    device: torch.device
    experiment: Experiment | None
    held_out: Callable[[], ImageSet | None]
    _model: Callable[[], Any]
    _surrogate: Callable[[Search], Any]
    _searches: Mapping[str, Search]
    _open: Callable[[Any, ImageSet], Evaluator]

    @cached_property
    def _evaluator(self) -> Evaluator:
        return self._open(self._model(), self.images)

    @contextmanager
    def running(self) -> Iterator[Target]:
        """The model as attacks meet it, in eval mode. Afterwards its mode and the global random state are as before."""
        with self._evaluator.running():
            yield self._evaluator.target.at("float32")

    def report(
        self, attacks: Mapping[str, Attack | tuple[Attack, str]] | None = None, threat: Threat | None = None
    ) -> Report:
        """Have the judge score these attacks, each perhaps on a view, or else the ones that the user chose."""

        searches = dict(self._searches) if attacks is None else {}
        for name, attack in (attacks or {}).items():
            searches[name] = Search(*attack) if isinstance(attack, tuple) else Search(attack)
        evaluator = self._evaluator
        wanting = [search for search in searches.values() if not evaluator.applies(search, self.threat)]
        helpers = [model for search in wanting if (model := self._surrogate(search)) is not None]
        require(len(helpers) < 2, "An analysis can run only one transfer attack. Name the attacks with --attack.")
        return report_on(
            evaluator, searches, threat or self.threat, evaluator.surrogate(helpers[0]) if helpers else None
        )

    @property
    def has_history(self) -> bool:
        return self.experiment is not None and not self.experiment.request.model

    def history(self) -> list[tuple[dict[str, Any], Callable[[], "AnalyzedModel"]]]:
        """For each epoch, its line of the training log, and a function that loads the model as it was then.

        Ask before using the model, and one training serves both. A model that came trained has no history.
        """

        if not (experiment := self.experiment) or not self.has_history:
            return []
        paths = experiment.training.epoch_weights(self.device, experiment.registry.all("observers"))

        def loader(place: int) -> Callable[[], AnalyzedModel]:
            def load() -> Any:
                module = open_trained(experiment.training.folder, experiment.registry).module
                module.load_state_dict(read_tensors(paths[place])[0])
                return experiment.wrapper.wrap(module) if experiment.wrapper else module

            return lambda: replace(self, _model=load)

        return [(read_tensors(path)[1], loader(place)) for place, path in enumerate(paths)]
