"""A board's rows, derived from run records."""

from collections.abc import Mapping, Sequence

import numpy as np

from advbench.results.run_records import Result, RunRecords
from advbench.results.schema import LEADING, OVERALL, UNRELIABLE, Row, attack_column, flagged, on_one_line, percent
from advbench.results.statistics import interval
from advbench.results.worst_case import flattened, pooled, worst_scores


def _is_as_low(result: Result, worst: np.ndarray) -> bool:
    return bool(result["scores"].mean() <= worst.mean() + 0.01)


def _row(own: RunRecords, suite: str, columns: Mapping[str, Sequence[Result]], options: Sequence[str] = ()) -> Row:
    results, record = flattened(columns), own.run.record
    worst, spent = worst_scores(results), (own.clean, *results)
    flags = {*record["flags"], *(flag for result in spent for flag in result["flags"])}
    doubted = {result["attack"] for result in results if UNRELIABLE in result["flags"]}
    # The same search may since have found a grip, through a view or a surrogate.
    if doubted <= {
        result["attack"] for result in results if UNRELIABLE not in result["flags"] and _is_as_low(result, worst)
    }:
        flags.discard(UNRELIABLE)
    versions = {f"{result['attack']}={result['version']}" for result in results}
    low, high = interval(worst)
    row = {name: record.get(name) for name in LEADING}
    row |= {name: on_one_line(value) for name, value in row.items() if isinstance(value, str)}
    row |= {"options": on_one_line(" ".join([record["options"], *map(str, options)])), "eps": float(record["eps"])}
    row |= {"clean": percent(own.clean["scores"].mean())}
    row |= {name: percent(worst_scores(group).mean()) if group else None for name, group in columns.items()}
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
    }


def family_rows(family: Sequence[RunRecords]) -> dict[str, dict[str, Row]]:
    """The rows of each run of one family, by the name of their suite record. The overall row's name is OVERALL."""
    everything = pooled(family)
    ranking = [not own.is_tuned(result) for own in family for result in own.attacks.values() if result["ranks"]]
    rows: dict[str, dict[str, Row]] = {own.run.name: {} for own in family}
    for own in family:
        for name, suite in own.suites.items():
            named = {attack_column(column): result for column, result in suite["columns"].items()}
            # A deleted result would make the row flatter its model, so there is no row until the attack is run again.
            if any(named.values()) and all(str(result) in own.attacks for result in filter(None, named.values())):
                columns = {column: [own.attacks[result]] if result else [] for column, result in named.items()}
                rows[own.run.name][name] = _row(own, suite["suite"], columns, suite["options"])
        if ranking:
            row = _row(own, OVERALL, everything)
            rows[own.run.name][OVERALL] = row if any(ranking) else flagged(row, ["custom-attack-options"])
    return rows
