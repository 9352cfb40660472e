from typing import Any

import click

from advbench.cli.display import exit_on_failures, results_only
from advbench.cli.options import config_option, requests_from, training_options


@click.command("train")
@config_option
@training_options
def command(**options: Any) -> None:
    """Train (or reuse) each defense, and print the folder that holds it.

    Under torchrun, the processes train each model together.
    """
    from advbench.runs.execute import train
    from advbench.training.ranks import is_first_rank, joining_ranks

    with results_only(), joining_ranks(options["device"] or "") as device:
        done, reports = train(requests_from(options | {"device": device or None})), is_first_rank()
    if reports:
        for path in done.paths:
            click.echo(path)
        exit_on_failures(done.failures)
