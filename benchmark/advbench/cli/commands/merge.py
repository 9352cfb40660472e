import click

from advbench.cli.options import out_option


@click.command("merge")
@click.argument("sources", metavar="[DIR|ARCHIVE]...", nargs=-1)
@out_option
def command(sources: tuple[str, ...], out: str) -> None:
    """Copy other people's runs into --out, and rebuild its boards.

    Each source is an output folder, a run folder or an evidence archive. With none, it only rebuilds the boards.
    """
    from advbench.evidence.merging import merge

    merged = merge(sources, out)
    if sources:
        click.echo(
            f"Runs added: {len(merged.added)}; extended: {len(merged.extended)}; already here: {len(merged.unchanged)}."
        )
    for path in merged.boards:
        click.echo(f"Board: {path}", err=True)
