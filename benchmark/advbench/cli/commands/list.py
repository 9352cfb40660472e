import json
from typing import Any

import click

from advbench.cli.display import print_table, results_only
from advbench.cli.options import json_option, plugin_option


def _describe(name: str, item: Any, origin: str) -> dict[str, Any]:
    from advbench.base.options import Configurable, option_values

    configurable = isinstance(item, type) and issubclass(item, Configurable)
    text = (vars(item).get("__doc__") or "") if isinstance(item, type) else getattr(item, "description", "")
    # A dataclass with no docstring is given its signature as one.
    summary = "" if configurable and text.startswith(f"{item.__name__}(") else text.strip().partition("\n")[0]
    return {
        "name": name,
        "description": summary,
        "options": option_values(item()) if configurable else {},
        "origin": origin,
    }


@click.command("list")
@click.argument("kind", required=False)
@plugin_option
@json_option
def command(kind: str | None, plugin: tuple[str, ...], as_json: bool) -> None:
    """Show the plugins, or those of one KIND such as defenses, with their options and origins."""
    from advbench.base.errors import unknown
    from advbench.base.options import format_option
    from advbench.plugins.registry import KINDS, Registry

    kinds = [plural for plural, singular in KINDS.items() if kind in (None, plural, singular)]
    if not kinds:
        raise unknown("kind of plugin", str(kind), KINDS)
    with results_only():
        registry = Registry(plugin)
        listing = {each: [_describe(name, *entry) for name, entry in registry.entries(each).items()] for each in kinds}
    if as_json:
        click.echo(json.dumps(listing, indent=1))
        return
    for each, entries in listing.items():
        lines = [
            [
                entry["name"],
                entry["description"],
                " ".join(f"{name}={format_option(value)}" for name, value in entry["options"].items()),
                entry["origin"],
            ]
            for entry in entries
        ]
        print_table([each, "description", "options", "origin"], lines)
