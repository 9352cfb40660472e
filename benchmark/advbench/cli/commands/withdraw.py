import click

from advbench.cli.options import out_option


@click.command("withdraw")
@click.argument("row")
@click.option("--reason", metavar="TEXT", default="", help="Why. The site lists the withdrawals that give one.")
@click.option("--undo", is_flag=True, help="Put a withdrawn row back.")
@out_option
def command(row: str, reason: str, undo: bool, out: str) -> None:
    """Take a row off the boards, keeping its records.

    ROW is a defense's name, a board's `run`, or a run folder.
    """
    from advbench.leaderboard.withdrawal import withdraw

    name = withdraw(row, out, reason=reason, undo=undo).name
    click.echo(f"{name} is back on the boards." if undo else f"{name} is withdrawn. --undo puts it back.")
