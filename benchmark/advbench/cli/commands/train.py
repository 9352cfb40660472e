import sys
from contextlib import redirect_stdout
from typing import Any

import click

from advbench.cli.display import exit_on_failures
from advbench.cli.options import request_from, training_options


@click.command("train")
@training_options
def command(**options: Any) -> None:
    """Train (or reuse) each defense, and print the folder that holds it."""
    from advbench.runs.execute import train

    with redirect_stdout(sys.stderr):
        done = train(request_from(options))
    for path in done.paths:
        click.echo(path)
    exit_on_failures(done.failures)
