import json
from dataclasses import asdict
from typing import Any

import click

from advbench.cli.display import results_only
from advbench.cli.options import consent_options, json_option, out_option


@click.command("judge")
@click.argument("row")
@click.argument("images")
@click.option("--by", metavar="TEXT", default="", help="Who made the images, or how. It is shown on the row's page.")
@consent_options
@out_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Score your own adversarial images against a row, and lower it if they are better.

    ROW is a defense's name, a board's `run`, or a run folder. IMAGES is an .npz, .npy, .safetensors or .pt file with
    images in the test set's order, or with `images` and `indices`.
    """
    from advbench.evidence.dispute import judge

    with results_only():
        ruling = judge(**options)
    if as_json:
        click.echo(json.dumps(asdict(ruling), indent=1))
        return
    click.echo(f"{ruling.run}: with these {ruling.images:,} images, accuracy is {ruling.accuracy:.2f}%.")
    if not ruling.lowered:
        click.echo(f"The worst case stays at {ruling.worst_before:.2f}%, so nothing was recorded.")
        return
    click.echo(f"The worst case falls from {ruling.worst_before:.2f}% to {ruling.worst_after:.2f}%.")
    if not ruling.on_overall_board:
        click.echo("The overall board will show it once the model has met a white-box search, such as --suite fast.")
