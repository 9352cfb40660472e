"""The model under test is probed once, then attacked and judged a chunk of images at a time."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from advbench.base.errors import InputError, PluginError, unknown
from advbench.base.hardware import full_precision, is_out_of_memory
from advbench.base.randomness import Randomness, derive_seed, preserving_global_state, seed_everything
from advbench.data.image_set import ImageSet
from advbench.evaluation.attack import Attack, Search
from advbench.evaluation.chunks import Outcome, chunks_of
from advbench.evaluation.judge import Judge, Verdicts, check_candidates, is_robust
from advbench.evaluation.target import Precision, Target
from advbench.models.acceleration import SPEEDUPS, Copies, accelerate
from advbench.models.classifier import Batcher, Classifier, Meter, as_module, default_batch_size, frozen
from advbench.models.probes import first_look, probe_gradients
from advbench.models.readout import is_saturated, unsaturate
from advbench.models.views import View, build_views
from advbench.threats.goal import ANY_WRONG_CLASS, Goal
from advbench.threats.threat import Threat

PROBE_IMAGES = 8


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
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        began = time.perf_counter()
        self.test_set, self.seed, self.device, self.allowed_speedups = test_set, seed, device, speedups
        self.model = as_module(model, device)
        self.meter, self.goal, self._held_out = Meter(), goal, held_out
        self.batcher = Batcher(batch_size or default_batch_size(test_set.shape, device))
        self._modules = [self.model]
        self._clean: dict[int, tuple[Tensor, ...]] = {}
        with self.running():
            built = build_views(self.model, views)
        searched = [name for name, (_, used) in built.items() if all(view.searched for view in used)]
        modules = {name: module for name, (module, _) in built.items()}
        modules |= {name: as_module(module, device) for name, module in (given_views or {}).items()}
        self._modules += modules.values()
        with self.running():
            self._sample, labels = test_set.batch(range(PROBE_IMAGES), device)
            target, self.judge, own = self._shrinking(lambda: self._probed(self.model))
            test_set.check_outputs(target.classes)
            target.flags.update(
                self._shrinking(lambda: probe_gradients(own.float32, self._sample, labels[: len(self._sample)]))
            )
            copies = {name: self._prepare(module) for name, module in modules.items()}
        self.speedups = own.speedups
        self.target = replace(target.with_views(copies, (*searched, *(given_views or {}))), spare=self.spare)
        self.setup_passes, self.setup_seconds = self.meter.passes, time.perf_counter() - began

    @contextmanager
    def running(self) -> Iterator[None]:
        """The state in which models are called, whatever the caller's was. Afterwards theirs is back."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(full_precision(self.device))
            stack.enter_context(preserving_global_state(self.device))
            if not gc.get_freeze_count():
                # A full collection walks all of torch's objects, which takes a tenth of a short search.
                # Young garbage goes first, or what each chunk leaves would be frozen with them and pile up.
                gc.collect(1)
                gc.freeze()
                stack.callback(gc.unfreeze)
            for module in self._modules:
                stack.enter_context(frozen(module))
            yield

    def _shrinking(self, probe: Callable[[], Any]) -> Any:
        """Run a probe on the sample, or on less of it if even that does not fit in memory."""
        while True:
            try:
                return probe()
            except (RuntimeError, MemoryError) as error:
                if len(self._sample) == 1 or not is_out_of_memory(error):
                    raise
                self._sample = self._sample[: len(self._sample) // 2]
                self.batcher.size = len(self._sample)

    def _accelerated(self, real: Classifier, outputs: Tensor, speed_up: bool = True) -> Copies:
        if is_saturated(outputs):
            module = unsaturate(real.module, self._sample.to(real.dtype))
            real = real.of(module)
        allowed = self.allowed_speedups if speed_up else ()
        return accelerate(real, self._sample, Randomness.for_images(self._sample, 0), allowed)

    def _prepare(self, module: nn.Module, speed_up: bool = True) -> Copies:
        return self._accelerated(*first_look(module, self._sample, self.meter), speed_up)

    def _probed(self, module: nn.Module) -> tuple[Target, Judge, Copies]:
        real, outputs = first_look(module, self._sample, self.meter)
        found = {"randomized": real.randomized, "saturated-outputs": is_saturated(outputs)}
        flags = {flag for flag, present in found.items() if present}
        judge, copies = Judge(real, self.batcher, self.goal), self._accelerated(real, outputs)
        target = Target(module, outputs.shape[1], self.seed, flags, judge, self.batcher, copies, self._prepare)
        return target, judge, copies

    def surrogate(self, model: Any) -> Target:
        module = as_module(model, self.device)
        self._modules.append(module)
        with self.running():
            target, _, _ = self._probed(module)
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

    def applies(self, search: Search, threat: Threat, surrogate: Target | None = None) -> bool:
        return search.attack.serves(threat) and search.attack.applies(self.target_of(search, surrogate))

    def clean(self, rows: range) -> Outcome:
        """The verdicts on the unperturbed images. The first chunk also carries the cost of the probes."""
        began, passes = time.perf_counter(), self.meter.passes
        with self.running():
            images, labels = self.test_set.batch(rows, self.device)
            verdicts = self._clean_verdicts(rows, images, labels, Randomness.for_images(images, self.seed))
        setup = (self.setup_passes, self.setup_seconds) if rows.start == 0 else (0, 0.0)
        spent = setup[0] + self.meter.passes - passes, setup[1] + time.perf_counter() - began
        return Outcome(verdicts, frozenset(self.target.flags), *spent)

    def _clean_verdicts(self, rows: range, images: Tensor, labels: Tensor, randomness: Randomness) -> Verdicts:
        if any(row not in self._clean for row in rows):
            columns = self.judge.score(images, labels, randomness)[1:]
            self._clean.update(zip(rows, zip(*(column.tolist() for column in columns), strict=True), strict=True))
        known = torch.tensor([self._clean[row] for row in rows], dtype=torch.float64, device=self.device)
        return Verdicts(images, known[:, 0], known[:, 1], known[:, 2].long())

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
        # A model's draws may depend on the batch, so clean images are always scored in the same batches.
        for whole in chunks_of(self.test_set):
            if whole.start < rows.stop and rows.start < whole.stop and whole[-1] not in self._clean:
                self.clean(whole)
        with self.running():
            images, labels = self.test_set.batch(rows, self.device)
            randomness = Randomness.for_images(images, self.seed)
            held = self._clean_verdicts(rows, images, labels, randomness)
            began, passes = time.perf_counter(), self.meter.passes
            # bf16 rounds a pixel by up to half a grey level, which would swamp a smaller perturbation.
            precision: Precision = "float32" if threat.per_pixel(images) < 1.5 / 255 else "bf16"
            target = self.target_of(search, surrogate, precision, progress=progress, flags={*self.target.flags, *flags})

            def consider(candidates: Any, chosen: Tensor, author: str) -> Verdicts:
                checked = check_candidates(candidates, images[chosen], threat, author)
                return self.judge.challenge(held, chosen, checked, labels, randomness)

            robust = is_robust(held).nonzero()[:, 0]
            if earlier is not None and len(robust):
                held = consider(earlier.to(self.device)[robust], robust, "An earlier result")
                robust = is_robust(held).nonzero()[:, 0]
            if threat.eps and len(robust):
                seed_everything(derive_seed(self.seed, search.name, rows.start), self.device)
                draws = randomness[robust].fork(search.name)
                candidates = _call(search.attack, target, images[robust], labels[robust], threat, draws)
                held = consider(candidates, robust, f"Attack {search.name!r}")
        return Outcome(held, frozenset(target.flags), self.meter.passes - passes, time.perf_counter() - began)


def _call(attack: Attack, *arguments: Any) -> Any:
    try:
        return attack(*arguments)
    except InputError:
        raise
    except Exception as error:
        raise PluginError(f"Attack {attack.name!r} failed: {type(error).__name__}: {error}") from error
