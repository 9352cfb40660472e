"""Tables and outcomes on the terminal. Users' text is never read as markup."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from advbench.base.errors import InputError, TrainingError


@contextmanager
def results_only() -> Iterator[None]:
    """Keep standard output for the result. What users' code and its libraries print goes to standard error."""
    real = sys.stdout
    real.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        real.flush()
        os.dup2(kept, 1)
        os.close(kept)


def print_table(
    header: Sequence[str], lines: Iterable[Sequence[str]], *, title: str = "", numbers_from: int = 99
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, title=title or None, title_justify="left", pad_edge=False, collapse_padding=True)
    for place, name in enumerate(header):
        numeric = place >= numbers_from
        table.add_column(name, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for line in lines:
        table.add_row(*line)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 220
    console.print(table)


def print_rows(rows: Sequence[dict[str, Any]]) -> None:
    from advbench.results.schema import grouped

    for alike in grouped(rows, lambda row: (row["dataset"], row["norm"], row["n"], row["suite"])):
        _print_alike(alike)


def _print_alike(rows: Sequence[Mapping[str, Any]]) -> None:
    from advbench.base.numbers import ANY_RADIUS, format_eps
    from advbench.results.flags import meaning
    from advbench.results.schema import MEDIAN, RADII, UNRELIABLE, attack_columns, headline_of, is_unreliable

    headline, attacks = headline_of(rows[0]), attack_columns([dict(row) for row in rows])
    others = [name for name in ("refused", "mce") if any(row.get(name) is not None for row in rows)]
    scores = ["clean", *others, *(attacks if headline == "worst" else ()), headline]
    ends, style = (RADII[1:], ".4g") if headline == MEDIAN else (("worst_low", "worst_high"), ".1f")

    def line(row: Mapping[str, Any]) -> list[str]:
        varied = {"eps": format_eps(row["eps"]), **{name: row[name] for name in ("seed", "arch", "recipe")}}
        extras = [
            f"{name}={value}"
            for name, value in varied.items()
            if len({each[name] for each in rows}) > 1 and value != ""
        ]
        name = " ".join(filter(None, [row["defense"], row["options"], *extras]))
        numbers = [
            "" if row.get(column) is None else format(row[column], style if column == headline else ".1f")
            for column in scores
        ]
        low, high = ("∞" if row[end] is None else format(row[end], style) for end in ends)
        if is_unreliable(row):
            numbers[-1] = f"≤{numbers[-1]}"
        return [
            name,
            row["flags"],
            *numbers,
            f"{format(0, style) if is_unreliable(row) else low}–{high}",
            f"{row['passes']:,.0f}",
        ]

    first, ranked = rows[0], sorted(rows, key=lambda row: (row["eps"], is_unreliable(row), -(row[headline] or 0)))
    radii = ", ".join(dict.fromkeys(format_eps(row["eps"]) for row in ranked))
    title = f"Accuracy (%) on {first['n']:,} images of {first['dataset']}, {first['norm']} {radii}"
    title = title.removesuffix(f" {ANY_RADIUS}")
    print_table(["defense", "flags", *scores, "95% interval", "passes"], map(line, ranked), title=title, numbers_from=2)
    if headline == "mean":
        by_kind = ([name, *(f"{row[name]:.1f}" for row in ranked)] for name in attacks)
        print_table(["corruption", *(row["defense"] for row in ranked)], by_kind, numbers_from=1)
    if any(map(is_unreliable, rows)):
        click.echo(f"{UNRELIABLE}: {meaning(UNRELIABLE)}")


def exit_on_failures(failures: Mapping[str, Exception]) -> None:
    for title, error in failures.items():
        cause = error if isinstance(error, InputError | TrainingError | OSError) else f"{type(error).__name__}: {error}"
        click.echo(f"Error: {title} failed: {cause}", err=True)
    if failures:
        raise SystemExit(2 if all(isinstance(error, InputError) for error in failures.values()) else 1)
