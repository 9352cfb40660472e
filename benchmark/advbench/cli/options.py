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

config_option = click.option("--config", metavar="FILE.toml", help="Options, and a list of runs. Flags override it.")

training_options = _together(
    click.option("--defense", metavar="A,B|all", help="Defenses to train, or to wrap around a --model."),
    click.option(
        "--preset", metavar="NAME", help="Defaults for the options below.  [default: paper on a GPU, else demo]"
    ),
    click.option("--dataset", metavar="NAME|PATH", help="A data set, an image folder, or an .npz."),
    click.option("--arch", metavar="NAME", help="The network to train: a name, or file.py:function."),
    click.option("--init", metavar="SPEC", help="Start from a trained model, in any form of --model."),
    click.option("--weights", metavar="FILE", help="A checkpoint to load into the --model or the --init."),
    click.option("--weights-key", metavar="KEY", help="Which of its state dicts, such as the averaged one."),
    click.option("--normalize", metavar="NAME|M,M,M/S,S,S", help="The input that it expects: cifar10, imagenet, …"),
    click.option("--teacher", metavar="SPEC", help="A model for the defense to learn from, in any form of --model."),
    click.option("--teacher-weights", metavar="FILE", help="A checkpoint to load into the --teacher."),
    click.option("--recipe", metavar="NAME", help="How to train it."),
    click.option("--epochs", type=int, metavar="N", help="Shorten or lengthen the recipe, keeping its shape."),
    click.option(
        "--norm",
        metavar="NAME",
        help="The threat, or a union such as linf+l2: see `advbench list threats`.  [default: linf]",
    ),
    click.option("--eps", metavar="8/255", help="Its radius, or several.  [default: the data set's usual one]"),
    click.option("--train-eps", metavar="8/255", help="The radius to train at.  [default: a single --eps]"),
    click.option("--seed", metavar="0,1,2", help="One row for each.  [default: 0]"),
    click.option(
        "--set", metavar="NAME.option=V", multiple=True, help="A plugin's or the recipe's option. V1,V2 runs both."
    ),
    click.option("--device", metavar="D", help="cpu, cuda, cuda:1 and so on.  [default: cuda if there is one]"),
    click.option("--executor", metavar="local|ray", help="ray spreads the work over a cluster.  [default: local]"),
    plugin_option,
    click.option("--out", metavar="DIR", help="Where leaderboards/ and runs/ go.  [default: .]"),
)

model_options = _together(
    click.option(
        "--model",
        metavar="SPEC",
        help="A trained model: file.py:function, package.module:function, timm:NAME, hf:OWNER/NAME, "
        "robustbench:NAME, a .pt2 export, or a folder that train wrote.",
    ),
    click.option("--reject-class", type=int, metavar="K", help="The output that means 'refused'."),
    click.option("--n", type=int, metavar="N", help="Use the first N test images."),
    click.option("--batch-size", type=int, metavar="B", help="Images per pass when attacking."),
)

attack_options = _together(
    click.option("--name", metavar="TEXT", help="The row's name.  [default: the defense's or the model's]"),
    click.option("--target", metavar="K|next|random", help="Count only that class as a break, on a board of its own."),
    click.option("--eight-bit", is_flag=True, default=None, help="Admit only images that an 8-bit file can hold."),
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
    click.option("--arch", metavar="SPEC", default="", help="The run's --arch file or --init, if it had one."),
    click.option("--dataset", metavar="NAME|PATH", default="", help="The run's data, if it is not a named data set."),
    click.option("--plugin", "plugins", metavar="FILE.py", multiple=True, help="A plugin file that the run needs."),
    click.option(
        "--trust", is_flag=True, help="Load whatever the record names. That runs its code: for your own runs."
    ),
    click.option("--device", metavar="D", default="", help="cpu, cuda and so on.  [default: cuda if there is one]"),
    click.option("--batch-size", type=int, metavar="B", help="Images per pass."),
)


def requests_from(options: dict[str, Any]) -> list["Request"]:
    from advbench.runs.config import read_config
    from advbench.runs.request import Request

    given = {name: value for name, value in options.items() if value not in (None, ()) and name != "config"}
    return read_config(options["config"], **given) if options.get("config") else [Request(**given)]
