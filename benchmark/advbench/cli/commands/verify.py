import json
from dataclasses import asdict
from typing import Any

import click

from advbench.cli.display import results_only
from advbench.cli.options import consent_options, json_option, out_option


@click.command("verify")
@click.argument("rows", metavar="[ROW]...", nargs=-1)
@click.option(
    "--records-only", is_flag=True, help="Only compare the boards with the records. Needs no model or images."
)
@consent_options
@out_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Score rows' stored images again, and fail on any mismatch.

    A ROW is a defense's name, a board's `run`, a run folder, an evidence archive or a whole board. The default is every
    row. Exits with 1 on a mismatch, and otherwise with 2 if a row could not be checked.
    """
    from advbench.evidence.verification import verify

    with results_only():
        results = verify(**options)
    if as_json:
        click.echo(json.dumps([asdict(found) | {"ok": found.ok} for found in results], indent=1))
    for found in [] if as_json else results:
        verdict = "MISMATCH" if found.problems else "not checked" if found.unchecked else "ok"
        counts = f" (images scored: {found.images:,}; board rows compared: {found.board_rows})" * found.ok
        details = filter(None, [*found.problems, found.unchecked, *found.notes])
        click.echo("\n  ".join([f"{found.run}: {verdict}{counts}", *details]))
    if not all(found.ok for found in results):
        raise SystemExit(1 if any(found.problems for found in results) else 2)
