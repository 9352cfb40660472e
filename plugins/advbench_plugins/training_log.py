"""Print a line for each epoch, and write it for TensorBoard if that is asked for."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from advbench import Epoch, Observer, hookimpl, say


def log_epoch(title: str, epoch: Epoch, _model: nn.Module) -> None:
    logged = "".join(f", {name} {float('nan') if mean is None else mean:.4g}" for name, mean in epoch.logged.items())
    say(
        f"{title}: epoch {epoch.number}/{epoch.total}, loss {epoch.loss:.3f}{logged}, clean {epoch.clean:.0%}, "
        f"PGD-7 {epoch.many_steps:.0%}, {epoch.seconds:.0f} s"
    )
    if epoch.overfits_catastrophically:
        say(
            f"{title}: catastrophic overfitting. It keeps {epoch.one_step:.0%} under one step, but "
            f"{epoch.many_steps:.0%} under seven. --set recipe.validation=500 keeps the best epoch instead of the last."
        )


def write_for_tensorboard(title: str, epoch: Epoch, _model: nn.Module) -> None:
    if not (folder := os.environ.get("ADVBENCH_TENSORBOARD")):
        return
    if find_spec("tensorboard") is None:
        say('ADVBENCH_TENSORBOARD is set, but TensorBoard is not installed: pip install ".[tensorboard]".')
        return
    from torch.utils.tensorboard import SummaryWriter

    accuracies = {"accuracy/clean": epoch.clean, "accuracy/pgd-1": epoch.one_step, "accuracy/pgd-7": epoch.many_steps}
    scalars = {"loss": epoch.loss, "lr": epoch.lr, **accuracies, **{f"defense/{k}": v for k, v in epoch.logged.items()}}
    # An epoch that is trained again after a stop takes the place of its first record.
    with SummaryWriter(Path(folder, re.sub(r"[^\w=+-]+", "_", title)).expanduser(), purge_step=epoch.number) as writer:
        for name, value in scalars.items():
            if value is not None:
                writer.add_scalar(name, value, epoch.number)


@hookimpl
def advbench_observers() -> list[Observer]:
    return [
        Observer("log", log_epoch, "Prints each epoch, and warns of catastrophic overfitting"),
        Observer("tensorboard", write_for_tensorboard, "Writes each epoch under $ADVBENCH_TENSORBOARD, if that is set"),
    ]
