"""Print a line for each epoch."""

from torch import nn

from advbench import Epoch, Observer, hookimpl, say


def log_epoch(title: str, epoch: Epoch, _model: nn.Module) -> None:
    say(
        f"{title}: epoch {epoch.number}/{epoch.total}, loss {epoch.loss:.3f}, clean {epoch.clean:.0%}, "
        f"PGD-7 {epoch.many_steps:.0%}, {epoch.seconds:.0f} s"
    )
    if epoch.overfits_catastrophically:
        say(
            f"{title}: catastrophic overfitting. It keeps {epoch.one_step:.0%} under one step, but "
            f"{epoch.many_steps:.0%} under seven. --set recipe.validation=500 keeps the best epoch instead of the last."
        )


@hookimpl
def advbench_observers() -> list[Observer]:
    return [Observer("log", log_epoch, "Prints each epoch, and warns of catastrophic overfitting")]
