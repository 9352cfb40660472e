"""The command line: parsing and display. Commands import the rest of advbench only when they run."""

import pkgutil
import signal
import threading
from importlib import import_module
from typing import Any

import click

from advbench.base.errors import InputError, TrainingError
from advbench.cli import commands


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which is how a scheduler takes a machine back. It ends a command as tidily as Ctrl-C does."""


def _terminate(_signal: int, _frame: Any) -> None:
    raise _Terminated


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, _terminate)
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, before))
        try:
            return super().invoke(ctx)
        except (InputError, TrainingError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt as stop:
            click.echo("Stopped. The same command carries on from here.", err=True)
            ctx.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="advbench")
def main() -> None:
    """Train a defense, attack it, and publish the table."""


for _module in pkgutil.iter_modules(commands.__path__):
    main.add_command(import_module(f"{commands.__name__}.{_module.name}").command)
