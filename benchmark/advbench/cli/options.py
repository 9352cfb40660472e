"""The options that commands share. Their names are the fields of a Request."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from advbench.runs.request import Request

Decorator = Callable[[Any], Any]


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


plugin_option = click.option("--plugin", metavar="FILE.py", multiple=True, help="Load a plugin without packaging it.")
out_option = click.option("--out", metavar="DIR", default=".", help="Where leaderboards/ and runs/ go.  [default: .]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")

training_options = _together(
    click.option("--defense", metavar="A,B|all", help="Defenses to train, or to wrap around a --model."),
    click.option(
        "--preset", metavar="NAME", help="Defaults for the options below.  [default: paper on a GPU, else demo]"
    ),
    click.option("--dataset", metavar="NAME|PATH", help="A data set, an image folder, or an .npz."),
    click.option("--arch", metavar="NAME", help="The network to train."),
    click.option("--recipe", metavar="NAME", help="How to train it."),
    click.option("--epochs", type=int, metavar="N", help="Shorten or lengthen the recipe, keeping its shape."),
    click.option("--norm", metavar="NAME", help="The threat: see `advbench list threats`.  [default: linf]"),
    click.option("--eps", metavar="8/255", help="Its radius, or several.  [default: the data set's usual one]"),
    click.option("--train-eps", metavar="8/255", help="The radius to train at.  [default: a single --eps]"),
    click.option("--seed", metavar="0,1,2", help="One row for each.  [default: 0]"),
    click.option(
        "--set", metavar="NAME.option=V", multiple=True, help="A plugin's or the recipe's option. V1,V2 runs both."
    ),
    click.option("--device", metavar="D", help="cpu, cuda, cuda:1 and so on.  [default: cuda if there is one]"),
    click.option("--executor", metavar="local|ray", help="ray spreads the work over a cluster.  [default: local]"),
    plugin_option,
    out_option,
)

model_options = _together(
    click.option(
        "--model",
        metavar="SPEC",
        help="A trained model: file.py:function, package.module:function, timm:NAME, robustbench:NAME, a .pt2 export, "
        "or a folder that train wrote.",
    ),
    click.option("--weights", metavar="FILE", help="A checkpoint to load into the --model."),
    click.option("--n", type=int, metavar="N", help="Use the first N test images."),
    click.option("--batch-size", type=int, metavar="B", help="Images per pass when attacking. It changes no verdict."),
)

attack_options = _together(
    click.option("--suite", metavar="NAME", help="The attacks to run.  [default: fast]"),
    click.option("--attack", metavar="A,B@view", help="Particular attacks instead. Their rows go to the custom board."),
    click.option(
        "--clean-check/--no-clean-check",
        default=None,
        help="Stop if a --model's clean accuracy points to a wrong label order or normalisation.  [default: on]",
    ),
    click.option("--surrogate", metavar="SPEC", help="A model to transfer from, where none can be trained."),
)


# For the commands that load a run's model again. Their names are the fields of a Consent.
consent_options = _together(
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


def request_from(options: dict[str, Any]) -> "Request":
    from advbench.runs.request import Request

    return Request(**{name: value for name, value in options.items() if value is not None})
