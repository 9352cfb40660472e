"""Training one model in several processes, as torchrun starts them. In one process all of this does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from advbench.base.errors import InputError, TrainingError
from advbench.base.hardware import pick_device
from advbench.base.progress import console

Value = TypeVar("Value")

# The first rank may wait this long for another job that is training the same model. torchrun notices a dead rank.
PATIENCE = timedelta(days=7)
_ALONE = ContextVar("alone", default=False)


def world() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if distributed.is_available() and distributed.is_initialized() and not _ALONE.get():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


@contextmanager
def alone() -> Iterator[None]:
    """For work in which the other ranks take no part."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def is_first_rank() -> bool:
    """The first rank alone takes locks, touches the cache and prints."""
    return world()[0] == 0


@contextmanager
def joining_ranks(device_name: str) -> Iterator[str]:
    """Join the other processes if torchrun started this one, and yield the device that is this process's own."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield device_name
        return
    if ":" in device_name:
        raise InputError(f"Under torchrun each process takes its own device. Leave out --device {device_name}.")
    on_gpu = device_name == "cuda" or (not device_name and torch.cuda.is_available())
    device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else device_name)
    if on_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpu else "gloo", timeout=PATIENCE)
    console.quiet = not is_first_rank()
    yield str(device)
    distributed.destroy_process_group()


@contextmanager
def failing_together() -> Iterator[None]:
    """End the process on a failure that the other ranks may not share, so that torchrun stops them.

    Going on to the next model would leave them waiting, or mix the gradients of two models.
    """
    try:
        yield
    except Exception as error:
        if world()[1] == 1 or isinstance(error, TrainingError):
            raise
        raise SystemExit(f"Error on rank {world()[0]}: {type(error).__name__}: {error}") from error


def from_first_rank(compute: Callable[[], Value]) -> Value:
    """Compute a value on the first rank, and hand it to the others, which need not share its disk."""
    box: list[Any] = [compute() if is_first_rank() else None]
    if world()[1] > 1:
        distributed.broadcast_object_list(box)
    return box[0]


def mean_across_ranks(tensor: Tensor) -> Tensor:
    """The mean over the processes, which is the same in all of them. It carries no gradient."""
    if world()[1] == 1:
        return tensor.detach()
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total / world()[1]


def whole_batch(rows: Tensor) -> Tensor:
    """The rows of every process, for a statistic or a loss that does not split into a sum over images.

    A loss that all ranks compute from them trains as it would in one process.
    """
    rank, ranks = world()
    if ranks == 1:
        return rows
    own = rows.detach().contiguous()
    parts = [torch.empty_like(own) for _ in range(ranks)]
    distributed.all_gather(parts, own)
    # Each rank contributes the gradient through its own rows, and those are then averaged, not summed.
    parts[rank] = own + ranks * (rows - own)
    return torch.cat(parts)


class _Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # The parameters alone: DistributedDataParallel would send the model's buffers around at every step.
        self.weights = nn.ParameterList(model.parameters())

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


def averaging_gradients(model: nn.Module) -> Callable[[Callable[[], Tensor]], Tensor]:
    """A function that computes a loss whose backward pass averages the model's gradients over the ranks.

    DistributedDataParallel expects one forward pass for each backward pass, so a defense's whole loss counts as one.
    """
    if world()[1] == 1:
        return _Loss(model)
    return nn.parallel.DistributedDataParallel(_Loss(model))
