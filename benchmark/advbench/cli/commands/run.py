import json
from typing import Any

import click

from advbench.cli.display import exit_on_failures, print_rows, results_only
from advbench.cli.options import (
    attack_options,
    config_option,
    json_option,
    model_options,
    requests_from,
    training_options,
)


@click.command("run")
@config_option
@training_options
@model_options
@attack_options
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Train (or reuse) each defense, attack it, and update the boards."""
    from advbench.runs.execute import run

    with results_only():
        done = run(requests_from(options))
    if as_json:
        click.echo(json.dumps(done.rows, indent=1))
    elif done.rows:
        print_rows(done.rows)
    for path in done.paths:
        click.echo(f"Board: {path}", err=True)
    exit_on_failures(done.failures)
