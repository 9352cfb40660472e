"""The options of the commands that load a run's model again. Their names are the fields of a Consent."""

from typing import Any

import click

_OPTIONS = (
    click.option("--model", metavar="SPEC", default="", help="The run's model, if its folder holds no checkpoint."),
    click.option("--weights", metavar="FILE", default="", help="The checkpoint to load into the --model."),
    click.option("--dataset", metavar="NAME|PATH", default="", help="The run's data, if it is not a named data set."),
    click.option("--plugin", "plugins", metavar="FILE.py", multiple=True, help="A plugin file that the run needs."),
    click.option(
        "--trust", is_flag=True, help="Load whatever the record names. That runs its code: for your own runs."
    ),
    click.option("--device", metavar="D", default="", help="cpu, cuda and so on.  [default: cuda if there is one]"),
    click.option("--batch-size", type=int, metavar="B", help="Images per pass."),
)


def consent_options(command: Any) -> Any:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
