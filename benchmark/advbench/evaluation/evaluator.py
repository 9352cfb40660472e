"""The model under test is probed once, then attacked and judged a chunk of images at a time."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from advbench.base.errors import InputError, ModelError, PluginError, require, unknown
from advbench.base.randomness import Randomness, derive_seed, seed_everything
from advbench.data.corruptions import CorruptedImages
from advbench.data.image_set import ImageSet
from advbench.evaluation.attack import Attack, Search
from advbench.evaluation.chunks import Outcome, chunks_of
from advbench.evaluation.clean_check import check_clean, choose_output
from advbench.evaluation.judge import Judge, Verdicts, check_candidates, is_robust
from advbench.evaluation.target import Precision, Target
from advbench.models.acceleration import SPEEDUPS, Copies
from advbench.models.gradients import probe_gradients
from advbench.models.host import PROBE_IMAGES, Host
from advbench.models.inspection import Inspection
from advbench.models.readout import is_saturated
from advbench.models.views import View, build_views
from advbench.threats.goal import ANY_WRONG_CLASS, Goal
from advbench.threats.threat import Threat, is_eight_bit


class Evaluator:
    """`views` holds registered views, which apply where they fit, and `given_views` the caller's own modules."""

    def __init__(
        self,
        model: Any,
        test_set: ImageSet,
        seed: int,
        device: torch.device,
        *,
        batch_size: int | None = None,
        views: Sequence[View] = (),
        given_views: Mapping[str, Any] | None = None,
        goal: Goal = ANY_WRONG_CLASS,
        held_out: Callable[[], ImageSet | None] = lambda: None,
        speedups: Sequence[str] = SPEEDUPS,
    ) -> None:
        began = time.perf_counter()
        self.test_set, self.seed, self.device, self.goal, self._held_out = test_set, seed, device, goal, held_out
        self._speedups = speedups
        self._originals = test_set.clean if isinstance(test_set, CorruptedImages) else test_set
        self._clean: dict[int, tuple[Tensor, ...]] = {}
        images, labels = test_set.batch(range(PROBE_IMAGES), device)
        self.host = Host(images, test_set.classes, batch_size)
        self.running, self.meter = self.host.running, self.host.meter
        self.model = self.host.admit(model)
        with self.running():
            self.inspection = self.host.inspect(self.model)
            choose_output(self.inspection, self._originals)
            if self.inspection.habits.kind != "labels":
                test_set.check_outputs(self.inspection.logits.shape[1])
            goal.check(self.inspection.logits.shape[1], test_set.labels)
            self.host.freeze_if_harmless(self.inspection)
            built = build_views(self.model, views)
        searched = [name for name, (_, used) in built.items() if all(view.searched for view in used)]
        modules = {name: module for name, (module, _) in built.items()} | dict(given_views or {})
        modules = {name: self.host.admit(module) for name, module in modules.items()}
        with self.running():
            target, self.judge, own = self._target(self.inspection)
            target.flags.update(probe_gradients(own.float32, images, labels))
            copies = {name: self._view(module) for name, module in modules.items()}
        self.speedups = own.speedups
        self.target = replace(target.with_views(copies, (*searched, *(given_views or {}))), spare=self.spare)
        self.setup_passes, self.setup_seconds = self.meter.passes, time.perf_counter() - began

    def _view(self, module: nn.Module, speed_up: bool = True) -> Copies:
        real, inspection = self.inspection, self.host.inspect(module, self.inspection.habits.classes)
        classes = inspection.logits.shape[1], real.logits.shape[1]
        if classes[0] != classes[1]:
            raise ModelError(f"A view or surrogate has {classes[0]} classes, and the model {classes[1]}.")
        return self.host.copies(inspection, self._speedups) if speed_up else Copies.of(inspection.classifier)

    def _target(self, inspection: Inspection) -> tuple[Target, Judge, Copies]:
        real, logits, batcher = inspection.classifier, inspection.logits, self.host.batcher
        found = {
            "randomized": real.randomized,
            "saturated-outputs": is_saturated(logits),
            "batch-dependent": real.habits.batch_dependent,
        }
        flags = {flag for flag, present in found.items() if present}
        judge, copies = Judge(real, batcher, self.goal, self.device), self.host.copies(inspection, self._speedups)
        target = Target(
            inspection.model, real.module, logits.shape[1], self.seed, flags, judge, batcher, copies, self._view
        )
        return target, judge, copies

    def surrogate(self, model: Any) -> Target:
        module = self.host.admit(model)
        with self.running():
            target, _, _ = self._target(self.host.inspect(module, self.inspection.habits.classes))
        if target.classes != self.target.classes:
            raise InputError(f"The surrogate has {target.classes} classes, and the model {self.target.classes}.")
        return target

    def spare(self, count: int) -> tuple[Tensor, Tensor] | None:
        images = self._held_out()
        if images is None:
            return None
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        return images.batch(order[:count], self.device)

    def target_of(
        self, search: Search, surrogate: Target | None = None, precision: Precision = "bf16", **changes: Any
    ) -> Any:
        """What the attack is handed: the target, one of its views, or an oracle."""
        target = replace(self.target, surrogate=surrogate, **changes).at(precision)
        if search.view:
            if search.view not in target.views:
                raise unknown("view of this model", search.view, target.views)
            target = target.views[search.view]
        return target.oracle() if search.attack.black_box else target

    def check_clean(self) -> None:
        """Raise InputError if the clean accuracy points to a slip in how the model was handed over."""
        passes = self.meter.passes
        with self.running():
            check_clean(self.judge, self._originals, self.device)
        self.setup_passes += self.meter.passes - passes

    def applies(self, search: Search, threat: Threat, surrogate: Target | None = None) -> bool:
        attack = search.attack
        fits = attack.minimal == (threat.eps == math.inf) and (attack.follows_goal or not self.goal.own_labels)
        return fits and all(map(attack.serves, threat.members)) and attack.applies(self.target_of(search, surrogate))

    def check_threat(self, threat: Threat) -> None:
        for rows in chunks_of(self.test_set) if threat.eight_bit else ():
            is_on_grid = bool(is_eight_bit(self.test_set.batch(rows)[0]).all())
            require(
                is_on_grid, "Some test images lie between grey levels, so they cannot be held to 8 bits. Round them."
            )

    def batch(self, rows: range) -> tuple[Tensor, Tensor]:
        """Test images, and their labels as the goal reads them."""
        images, labels = self.test_set.batch(rows, self.device)
        return images, self.goal.labels_for(images, labels, rows)

    def clean(self, rows: range) -> Outcome:
        """The verdicts on the unperturbed images. The first chunk also carries the cost of the probes."""
        began, passes = time.perf_counter(), self.meter.passes
        with self.running():
            images, labels = self.batch(rows)
            verdicts = self._clean_verdicts(rows, images, labels, Randomness.for_images(images, self.seed))
        setup = (self.setup_passes, self.setup_seconds) if rows.start == 0 else (0, 0.0)
        spent = setup[0] + self.meter.passes - passes, setup[1] + time.perf_counter() - began
        return Outcome(verdicts, frozenset(self.target.flags), *spent)

    def _clean_verdicts(self, rows: range, images: Tensor, labels: Tensor, randomness: Randomness) -> Verdicts:
        if any(row not in self._clean for row in rows):
            columns = self.judge.score(images, labels, randomness, images)[1:]
            self._clean.update(zip(rows, zip(*(column.tolist() for column in columns), strict=True), strict=True))
        known = torch.tensor([self._clean[row] for row in rows], dtype=torch.float64, device=self.device)
        return Verdicts(images, known[:, 0], known[:, 1], known[:, 2].long())

    def unattacked(self, rows: range, seed: int | None = None) -> tuple[Verdicts, Tensor, Randomness]:
        """A chunk's clean verdicts, its labels, and its draws under the evaluator's seed or another."""
        images, labels = self.batch(rows)
        randomness = Randomness.for_images(images, self.seed if seed is None else seed)
        if seed not in (None, self.seed):
            with self.running():
                return self.judge.score(images, labels, randomness, images), labels, randomness
        # A model's draws may depend on the batch, so clean images are always scored in the same batches.
        for whole in chunks_of(self.test_set):
            if whole.start < rows.stop and rows.start < whole.stop and whole[-1] not in self._clean:
                self.clean(whole)
        return self._clean_verdicts(rows, images, labels, randomness), labels, randomness

    def attack(
        self,
        search: Search,
        threat: Threat,
        rows: range,
        *,
        flags: Iterable[str] = (),
        earlier: Tensor | None = None,
        surrogate: Target | None = None,
        progress: Callable[[float], None] = lambda _fraction: None,
    ) -> Outcome:
        """Attack the images that are still robust. `earlier` holds an admissible image for each, to start from."""
        held, labels, randomness = self.unattacked(rows)
        images = held.images
        with self.running():
            began, passes = time.perf_counter(), self.meter.passes
            # bf16 rounds a pixel by up to half a grey level, which would swamp a smaller perturbation.
            precision: Precision = "float32" if threat.per_pixel(images) < 1.5 / 255 else "bf16"
            found_by, flags = Counter[str](), {*self.target.flags, *flags}
            target = self.target_of(search, surrogate, precision, progress=progress, flags=flags, found_by=found_by)

            def consider(candidates: Any, chosen: Tensor, author: str) -> Verdicts:
                checked = check_candidates(candidates, images[chosen], replace(threat, eight_bit=False), author)
                return self.judge.challenge(held, chosen, threat.snap(checked, images[chosen]), labels, randomness)

            robust = (is_robust(held) & self.goal.can_break(labels)).nonzero()[:, 0]
            if earlier is not None and len(robust):
                held = consider(earlier.to(self.device)[robust], robust, "An earlier result")
                robust = robust[is_robust(held)[robust]]
            if threat.eps and len(robust):
                seed_everything(derive_seed(self.seed, search.name, rows.start), self.device)
                draws = randomness[robust].fork(search.name)
                candidates = _call(search.attack, target, images[robust], labels[robust], threat, draws)
                held = consider(candidates, robust, f"Attack {search.name!r}")
                self.inspection.check_unchanged()
        return Outcome(held, frozenset(target.flags), self.meter.passes - passes, time.perf_counter() - began, found_by)


def _call(attack: Attack, *arguments: Any) -> Any:
    try:
        return attack(*arguments)
    except InputError:
        raise
    except Exception as error:
        raise PluginError(f"Attack {attack.name!r} failed: {type(error).__name__}: {error}") from error
