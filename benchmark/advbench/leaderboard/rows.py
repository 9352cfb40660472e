"""A board's rows, derived from run records."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from advbench.base.numbers import ANY_RADIUS
from advbench.results.corruption_scores import CorruptionScores
from advbench.results.run_records import Result, RunRecords
from advbench.results.schema import (
    BROUGHT,
    LEADING,
    OVERALL,
    RADII,
    UNRELIABLE,
    Row,
    attack_column,
    flagged,
    on_one_line,
    percent,
)
from advbench.results.statistics import by_class, interval, median_with_interval
from advbench.results.worst_case import (
    Columns,
    by_column,
    flattened,
    pooled,
    smallest_breaks,
    twins_of,
    with_other_breaks,
    worst_scores,
)

TUNED = "custom-attack-options"


class RunRows(NamedTuple):
    """`listed` has a row for each board, or on the custom one for each list of attacks. The overall one is OVERALL.

    `asked` is by suite record. It names a listed row, and the cells that differ for that command's own options.
    """

    listed: dict[str, Row]
    asked: dict[str, tuple[str, Row]]


def _is_as_low(result: Result, worst: np.ndarray) -> bool:
    return bool(result["scores"].mean() <= worst.mean() + 0.01)


def _accuracies(columns: Mapping[str, Sequence[Result]]) -> Row:
    return {name: percent(worst_scores(group).mean()) if group else None for name, group in columns.items()}


def _row(own: RunRecords, suite: str, columns: Columns, others: Sequence[str] = BROUGHT) -> Row:
    """The columns named in `others` count for the figure, but not for the row's flags, cost or versions."""
    results = flattened({name: group for name, group in columns.items() if name not in others})
    worst, spent, record = worst_scores(flattened(columns) or [own.clean]), (own.clean, *results), own.run.record
    flags = {*record["flags"], *(flag for result in spent for flag in result["flags"])}
    doubted = {result["attack"] for result in results if UNRELIABLE in result["flags"]}
    # The same search may since have found a grip, through a view or a surrogate.
    if doubted <= {
        result["attack"] for result in results if UNRELIABLE not in result["flags"] and _is_as_low(result, worst)
    }:
        flags.discard(UNRELIABLE)
    versions = {f"{result['attack']}={result['version']}" for result in results}
    (low, high), refusal = interval(worst), (record.get("goal") or {}).get("reject_class")
    row = {name: record.get(name) for name in LEADING}
    row |= {name: on_one_line(value) for name, value in row.items() if isinstance(value, str)}
    eps = record["eps"] if isinstance(record["eps"], str) else float(record["eps"])
    row |= {"eps": eps, "clean": percent(own.clean["scores"].mean()), **_accuracies(columns)}
    return row | {
        "worst": percent(worst.mean()),
        "worst_low": percent(low),
        "worst_high": percent(high),
        "flags": " ".join(sorted(map(str, flags))),
        "passes": round(sum(result["passes"] for result in spent) / record["n"], 1),
        "train_seconds": record["train_seconds"] and round(record["train_seconds"], 1),
        "attack_seconds": round(sum(result["seconds"] for result in spent), 2),
        "run": own.run.name,
        "suite": suite,
        "versions": ";".join([*sorted(versions), f"judge={record['judge'].get('version')}"]),
        "images": record["images"],
        "model_key": record["model_key"],
        "method": str(own.run.provenance().get("method") or ""),
        "attack_options": "",
        "worst_class": percent(min(by_class(worst, record["labels"]).values())),
        **({} if refusal is None else {"refused": percent((own.clean["predictions"] == refusal).mean())}),
    }


def _suite_columns(own: RunRecords) -> dict[str, Columns]:
    """By suite record. A deleted result would flatter its model, so there is no row until the attack is run again."""
    found = {}
    for name, suite in own.suites.items():
        named = {attack_column(column): result for column, result in suite["columns"].items()}
        if (any(named.values()) or not named) and all(
            str(result) in own.attacks for result in filter(None, named.values())
        ):
            found[name] = {column: [own.attacks[result]] if result else [] for column, result in named.items()}
    return found


def _options_as_asked(own: RunRecords, suite: str) -> str:
    return on_one_line(" ".join([own.run.record["options"], *map(str, own.suites[suite]["options"])]))


def _overall(own: RunRecords, family: Sequence[RunRecords], columns: Columns, others: Sequence[str]) -> dict[str, Row]:
    twins = twins_of(own, family)
    tuned = [each.is_tuned(result) for each in twins for result in each.attacks.values() if result["ranks"]]
    return {OVERALL: flagged(_row(own, OVERALL, columns, others), [TUNED] * all(tuned))} if tuned else {}


def _on_corruptions(own: RunRecords, row: Row) -> Row:
    """No image has a worst case here, so that column repeats the mean."""
    found = CorruptionScores.of(own.clean["scores"], own.run.record["corruptions"])
    count, mean = len(found.clean), percent(found.mean.mean())
    row = (
        {name: row[name] for name in LEADING}
        | {name: percent(each.mean()) for name, each in found.by_corruption.items()}
        | row
    )
    row |= {"n": count, "clean": percent(found.clean.mean()), "passes": round(row["passes"] * row["n"] / count, 1)}
    row |= dict(zip(("worst_low", "worst_high"), map(percent, interval(found.mean)), strict=True))
    row |= {"worst_class": percent(min(by_class(found.mean, own.run.record["labels"][:count]).values()))}
    return row | {"worst": mean, "mean": mean} | ({} if found.mce is None else {"mce": percent(found.mce)})


def _with_radii(row: Row, radii: np.ndarray) -> Row:
    """If half of the images have no break at any radius, the search was lost."""
    figures = [float(f"{each:.6g}") if each < np.inf else None for each in median_with_interval(radii)]
    return flagged(row | dict(zip(RADII, figures, strict=True)), [UNRELIABLE] * (figures[0] is None))


def rows_of_run(own: RunRecords, family: Sequence[RunRecords]) -> RunRows:
    everything, suites = pooled(own, family), _suite_columns(own)
    rows, alike = RunRows(_overall(own, family, everything, BROUGHT), {}), dict[str, list[str]]()
    for name, columns in suites.items():
        alike.setdefault(repr([own.suites[name]["suite"], *sorted(columns)]), []).append(name)
    for key, names in alike.items():
        columns = {column: [each for name in names for each in suites[name][column]] for column in suites[names[0]]}
        tuned = any(group and all(map(own.is_tuned, group)) for group in columns.values())
        # A black-box figure is about another attacker, so breaks that took gradients do not count for it.
        if not all(result.get("black_box", not result["ranks"]) for result in flattened(columns)):
            columns = with_other_breaks(columns, flattened(everything), own.clean)
        options = sorted({str(option) for name in names for option in own.suites[name]["options"]})
        row = _row(own, own.suites[names[0]]["suite"], columns) | {"attack_options": on_one_line(" ".join(options))}
        if own.run.record.get("corruptions"):
            row = _on_corruptions(own, row)
        elif row["eps"] == ANY_RADIUS:
            row = _with_radii(row, smallest_breaks(own, family))
        rows.listed[key] = flagged(row, [TUNED] * tuned)
        for name in names:
            rows.asked[name] = key, {"options": _options_as_asked(own, name), **_accuracies(suites[name])}
    return rows


def rows_in_format_1(own: RunRecords, family: Sequence[RunRecords]) -> list[Row]:
    """A board of that format has a row for each choice of attack options, and no breaks from other suites or tests."""
    twins = by_column(result for each in twins_of(own, family) for result in each.attacks.values())
    by_suite = [
        _row(own, own.suites[name]["suite"], columns) | {"options": _options_as_asked(own, name)}
        for name, columns in _suite_columns(own).items()
    ]
    rows = (*by_suite, *_overall(own, family, twins, ()).values())
    return [row | {"method": "", "worst_class": None} for row in rows]
