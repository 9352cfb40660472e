"""A training's optimisers and schedules: stepped together, and saved so that they resume exactly."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook

from advbench.base.errors import PluginError
from advbench.training.defense import Defense
from advbench.training.recipe import Recipe


class Optimizers:
    """An optimiser with no scheduler of its own follows the recipe's schedule, in multiples of its first rate."""

    def __init__(self, defense: Defense, model: nn.Module, recipe: Recipe, steps: int) -> None:
        self.name, self.model, self.recipe, self.steps_taken = defense.name, model, recipe, 0
        self.is_the_recipes = type(defense).optimizers is Defense.optimizers
        made: Any = defense.optimizers(model, recipe, steps)
        made = list(made) if isinstance(made, Sequence) else [made]
        self.schedulers = [each for each in made if isinstance(each, LRScheduler)]
        self.all: list[Any] = list(dict.fromkeys(each.optimizer if each in self.schedulers else each for each in made))
        if not self.all or not all(isinstance(each, Optimizer) for each in self.all):
            raise PluginError(f"{self.name}.optimizers must return torch optimisers and schedulers, not {made!r}.")
        if any(isinstance(each, ReduceLROnPlateau) for each in self.schedulers):
            raise PluginError(
                f"{self.name}'s schedulers take a step after every batch, which ReduceLROnPlateau cannot."
            )
        held = {*model.parameters(), *model.buffers()}
        if not all(weight in held for each in self.all for group in each.param_groups for weight in group["params"]):
            raise PluginError(f"{self.name} optimises a tensor that its model does not hold, so it could not resume.")
        self.peaks = {each: [group["lr"] for group in each.param_groups] for each in self.all}
        self._others: dict[Optimizer, int] = {}

    def describe(self) -> list[dict[str, Any]]:
        schedules = {each.optimizer: type(each).__name__ for each in self.schedulers}
        return [
            {"kind": type(each).__name__, "lr": [*map(float, rates)], "schedule": schedules.get(each, "recipe")}
            for each, rates in self.peaks.items()
        ]

    def begin_step(self, progress: float) -> float:
        """Set the rates, and return the first."""
        scheduled = [each.optimizer for each in self.schedulers]
        for optimizer in (each for each in self.all if each not in scheduled):
            for group, peak in zip(optimizer.param_groups, self.peaks[optimizer], strict=True):
                group["lr"] = peak * self.recipe.multiple(progress)
                if self.is_the_recipes and "momentum" in group:
                    group.update(self.recipe.rates(progress))
        return float(self.all[0].param_groups[0]["lr"])

    def descend(self, loss: Tensor, which: int | None) -> None:
        chosen = self.all if which is None else [self.all[which]]
        for optimizer in chosen:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in chosen:
            optimizer.step()

    def end_step(self) -> None:
        self.steps_taken += 1
        for scheduler in self.schedulers:
            scheduler.step()

    @contextmanager
    def refusing_others(self) -> Iterator[None]:
        """An optimiser that a defense keeps to itself from step to step would start afresh after a stop."""

        def check(optimizer: Optimizer, *_arguments: Any) -> None:
            if optimizer in self.all or any(
                optimizer in vars(each).values() for each in self.all if not self.is_the_recipes
            ):
                return
            if (
                any(optimizer.state.values())
                and self._others.setdefault(optimizer, self.steps_taken) < self.steps_taken
            ):
                raise PluginError(
                    f"{self.name} keeps its own {type(optimizer).__name__}, whose state would be lost on a resume. "
                    "Return it from the defense's `optimizers` method, and take each step with `update`."
                )
            self._others = {each: step for each, step in self._others.items() if step >= self.steps_taken - 8}

        with register_optimizer_step_post_hook(check):
            yield

    def state(self) -> tuple[dict[str, Tensor], Any]:
        tensors: dict[str, Tensor] = {}

        def stored(value: Any) -> Any:
            if isinstance(value, Tensor):
                tensors[name := f"optimizer/{len(tensors)}"] = value
                return {"tensor": name}
            if isinstance(value, dict):
                return {"dict": [[key, stored(item)] for key, item in value.items()]}
            return [*map(stored, value)] if isinstance(value, list | tuple) else value

        return tensors, stored([each.state_dict()["state"] for each in self.all])

    def restore(self, tensors: dict[str, Tensor], record: Any, steps: int) -> None:
        def restored(value: Any) -> Any:
            if isinstance(value, dict):
                return tensors[value["tensor"]] if "tensor" in value else {k: restored(v) for k, v in value["dict"]}
            return [*map(restored, value)] if isinstance(value, list) else value

        # Schedulers hold functions, which cannot be stored, so their steps are taken again.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(steps):
                self.end_step()
        if record is None:
            # Format 1 had only SGD's momentum, under the weights' names.
            states = [{"momentum_buffer": tensors[f"momentum/{name}"]} for name, _ in self.model.named_parameters()]
        for optimizer, state in zip(self.all, restored(record) if record else [dict(enumerate(states))], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            for weight, values in optimizer.state.items():
                # Fused kernels take a weight and its state to be laid out alike.
                alike = {name: each for name, each in values.items() if getattr(each, "shape", None) == weight.shape}
                values |= {name: torch.empty_like(weight, dtype=each.dtype).copy_(each) for name, each in alike.items()}
