"""Progress and time left, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, highlight=False, markup=False, emoji=False)
SECONDS_BETWEEN_LOG_LINES = 10


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


@contextmanager
def tracking(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done. A terminal gets a bar, and a log file a line now and then."""
    if console.is_terminal:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=1)
            yield lambda done: bar.update(task, completed=done)
        return

    began = last_line = time.monotonic()
    first: float | None = None

    def log(done: float) -> None:
        nonlocal first, last_line
        first = done if first is None else first
        now = time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LOG_LINES and first < done < 1:
            left = timedelta(seconds=round((now - began) * (1 - done) / (done - first)))
            say(f"{description}: {done:.0%}, {left} left")
            last_line = now

    yield log
