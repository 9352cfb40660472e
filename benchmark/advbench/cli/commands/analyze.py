from typing import Any

import click

from advbench.cli.display import print_table, results_only
from advbench.cli.options import attack_options, json_option, model_options, requests_from, training_options


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:.4g}"
    return "" if value is None else str(value)


@click.command("analyze")
@click.argument("analysis", metavar="NAME")
@training_options
@model_options
@attack_options
@json_option
def command(analysis: str, as_json: bool, **options: Any) -> None:
    """Explain models with the analysis NAME, as a CSV and a figure. `advbench list analyses` shows them all."""
    from advbench.analysis.execute import analyze

    with results_only():
        findings = analyze(analysis, requests_from(options)[0])
    if as_json:
        click.echo(findings.table.to_json(orient="records", indent=1, double_precision=15))
    else:
        summary = findings.summary
        print_table(list(summary.columns), ([*map(_cell, line)] for line in summary.itertuples(index=False)))
    for path in findings.paths:
        click.echo(f"Wrote {path}", err=True)
