"""Make a network's passes fast while it trains. Only its body changes: heads, losses and attacks stay in float32.

The choices follow from the hardware and the size of the job, never from a stopwatch, so a resumed run repeats them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import MethodType

import torch
from torch import Tensor, nn

from advbench.base.hardware import has_fast_bfloat16
from advbench.base.progress import say
from advbench.models import stem
from advbench.models.guard import frozen
from advbench.models.layers import multiply_adds, trace_layers
from advbench.training.network import Network

BFLOAT16_PAYS_FROM_MULTIPLY_ADDS = 2_000_000
COMPILING_PAYS_FROM_MULTIPLY_ADDS = {"cpu": 1e14, "cuda": 2e15}
"""Of one forward pass over every image of every epoch."""

_ATTACKING = ContextVar("attacking", default=False)


@contextmanager
def attacking() -> Iterator[None]:
    """Promise that the passes made here are differentiated with respect to the images only."""
    token = _ATTACKING.set(True)
    try:
        yield
    finally:
        _ATTACKING.reset(token)


@cache
def can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(4, device=device))
    except Exception as error:
        # A missing compiler, Python header or Triton each raise something different.
        say(f"Training without torch.compile, which does not work here: {str(error).strip().splitlines()[0]}")
        return False
    return True


def choose_speedups(network: Network, images_seen: int, device: torch.device) -> tuple[str, ...]:
    """For a network that is still on the CPU."""
    with frozen(network):
        work = multiply_adds(trace_layers(network, torch.zeros(1, *network.shape)))
    is_long = work * images_seen >= COMPILING_PAYS_FROM_MULTIPLY_ADDS.get(device.type, torch.inf)
    pays = {
        "bfloat16": has_fast_bfloat16(device) and work >= BFLOAT16_PAYS_FROM_MULTIPLY_ADDS,
        "compile": is_long and can_compile(device),
        "blocked-stem": device.type == "cpu" and any(map(stem.suits, network.modules())),
    }
    return tuple(name for name in pays if pays[name])


def _forward(body: nn.Module, images: Tensor) -> Tensor:
    return type(body).forward(body, images)


def _run_stem(layer: nn.Conv2d, images: Tensor) -> Tensor:
    if _ATTACKING.get() and images.requires_grad:
        return stem.BlockedStem(layer)(images)
    return nn.Conv2d.forward(layer, images)


class FastPasses:
    """`saw_attack` says whether any pass so far was differentiated with respect to its images."""

    def __init__(self, speedups: tuple[str, ...]) -> None:
        # The compiler makes a stem of its own.
        self.speedups = tuple(name for name in speedups if name != "blocked-stem" or "compile" not in speedups)
        self.compiled, self.saw_attack = None, False
        if "compile" in speedups:
            # Graphs of earlier models would count towards the limit at which torch silently stops compiling.
            torch.compiler.reset()
            self.compiled = torch.compile(_forward, dynamic=False)

    @contextmanager
    def within(self, model: nn.Module) -> Iterator[None]:
        """The model keeps its modules and the names of its weights, and is an ordinary one again afterwards."""
        bodies = {module.body for module in model.modules() if isinstance(module, Network)}
        forwards: dict[nn.Module, Callable[..., Tensor]] = dict.fromkeys(bodies, self._run)
        if "blocked-stem" in self.speedups:
            stems = (layer for body in bodies for layer in body.modules() if stem.suits(layer))
            forwards = dict.fromkeys(stems, _run_stem) | forwards
        for module, forward in forwards.items():
            # A bound method follows its module through a deep copy, which a closure would not.
            vars(module)["forward"] = MethodType(forward, module)
        try:
            yield
        finally:
            for module in forwards:
                del vars(module)["forward"]

    def _run(self, body: nn.Module, images: Tensor) -> Tensor:
        self.saw_attack |= images.requires_grad
        with torch.autocast(images.device.type, torch.bfloat16, "bfloat16" in self.speedups):
            if self.compiled and _ATTACKING.get():
                # A compiled backward pass computes every gradient that it could be asked for.
                weights = [weight.requires_grad_(False) for weight in body.parameters() if weight.requires_grad]
                features = self.compiled(body, images)
                for weight in weights:
                    weight.requires_grad_(True)
            elif self.compiled and not images.requires_grad:
                features = self.compiled(body, images)
            else:
                # This may be a penalty on the gradient, and compiled code cannot be differentiated twice.
                features = _forward(body, images)
        return features.float()
