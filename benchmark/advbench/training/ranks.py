"""Training one model in several processes."""

from torch import Tensor, distributed


def world() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def mean_across_ranks(tensor: Tensor) -> Tensor:
    """Average in place over the processes, so that a defense's statistics agree in all of them."""
    if world()[1] > 1:
        distributed.all_reduce(tensor)
        tensor /= world()[1]
    return tensor
