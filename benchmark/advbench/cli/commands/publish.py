from typing import Any

import click

from advbench.cli.options import out_option


@click.command("publish")
@click.argument("sources", metavar="[BOARD.csv|DIR]...", nargs=-1)
@out_option
@click.option("--to", metavar="DIR", help="Where to write.  [default: site/ under --out]")
@click.option("--title", metavar="TEXT", help="The name of the site and of the documents.")
@click.option("--format", "formats", metavar="A,B", help="Any of site, markdown, latex, robustbench.  [default: all]")
@click.option(
    "--examples", type=int, metavar="N", help="Adversarial images on each row's page.  [default: 6 of public data]"
)
@click.option("--evidence", is_flag=True, help="Also pack each row's records, images and weights for `verify`.")
def command(formats: str | None, **options: Any) -> None:
    """Turn boards into a static site, Markdown, LaTeX and RobustBench's entries."""
    from advbench.publishing.publication import publish

    options["formats"] = formats and [name.strip() for name in formats.split(",")]
    published = publish(**{name: value for name, value in options.items() if value is not None})
    count = len(published.boards)
    click.echo(f"Published {count} {'board' if count == 1 else 'boards'}:", err=True)
    for path in published.starting_points:
        click.echo(path)
