import json
from dataclasses import asdict

import click

from advbench.cli.options import json_option, out_option


@click.command("compare")
@click.argument("a")
@click.argument("b")
@click.option("--column", metavar="NAME", default="worst", help="clean, or one attack.  [default: the overall worst]")
@click.option("--eps", metavar="8/255", help="The radius, if both were attacked at several.")
@out_option
@json_option
def command(a: str, b: str, column: str, eps: str | None, out: str, as_json: bool) -> None:
    """Test whether two rows differ, image by image.

    A and B are each a defense's name, a board's `run`, or a run folder.
    """
    from advbench.leaderboard.comparison import compare

    found = compare(a, b, out, column=column, eps=eps)
    if as_json:
        click.echo(json.dumps(asdict(found), indent=1))
        return
    lines = [
        f"A: {found.a:.2f}%  {a}",
        f"B: {found.b:.2f}%  {b}",
        f"A − B in {found.column}: {found.difference:+.2f} points, 95% interval {found.low:+.2f} to {found.high:+.2f}",
        f"Of {found.n:,} images, A is better on {found.a_better:,} and B on {found.b_better:,}.",
    ]
    if found.about == "seeds":
        lines.append("A tie: these are seeds of one method, so the difference is only the noise of training.")
    else:
        verdict = (
            "A tie: the difference is within the noise." if found.tie else f"{'AB'[found.difference < 0]} is better."
        )
        lines.append(f"Test between these {found.about}: p = {found.p_value:.3g}. {verdict}")
    click.echo("\n".join([*lines, *found.notes]))
