"""A board's rows, derived from run records."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from advbench.records import CLEAN, RunFolder
from advbench.statistics import interval, worst_choice

LEADING = ("defense", "options", "arch", "parameters", "recipe", "dataset", "norm", "eps", "seed", "n", "clean")
TRAILING = ("worst", "worst_low", "worst_high", "flags", "passes", "train_seconds", "attack_seconds", "run", "images")
OVERALL = ""
Row = dict[str, Any]
Result = Mapping[str, Any]


def percent(fraction: Any) -> float:
    return round(100 * float(fraction), 4)


def worst_scores(results: Sequence[Result]) -> np.ndarray:
    """Each image's score under the attack that did best on it. Every attack's result already covers the clean image."""
    scores = np.array([result["scores"] for result in results], dtype=float)
    choice = worst_choice(list(scores), [result["selection"] or result["scores"] for result in results])
    return scores[choice, np.arange(len(choice))]


def column_of(result: Result) -> str:
    return f"{result['attack']}@{result['view']}" if result["view"] else result["attack"]


def _row(
    run: RunFolder,
    clean: Result,
    columns: Mapping[str, Sequence[Result]],
    options: Sequence[str],
    newest: Mapping[str, str],
) -> Row:
    results = list({id(result): result for group in columns.values() for result in group}.values())
    worst, record = worst_scores(results), run.record
    flags = {*record["flags"], *(flag for result in (clean, *results) for flag in result["flags"])}
    for group in filter(None, columns.values()):
        if all(result["version"] != newest[result["attack"]] for result in group):
            flags.add(f"other-version:{group[0]['attack']}")
    low, high = interval(worst)
    row = {name: record.get(name) for name in LEADING}
    row |= {"options": " ".join([record["options"], *options]).strip(), "clean": percent(np.mean(clean["scores"]))}
    row |= {name: percent(worst_scores(group).mean()) if group else None for name, group in columns.items()}
    return row | {
        "worst": percent(worst.mean()),
        "worst_low": round(percent(low), 2),
        "worst_high": round(percent(high), 2),
        "flags": " ".join(sorted(flags)),
        "passes": round(sum(result["passes"] for result in (clean, *results)) / record["n"], 1),
        "train_seconds": record["train_seconds"] and round(record["train_seconds"], 1),
        "attack_seconds": round(sum(result["seconds"] for result in (clean, *results)), 2),
        "run": run.name,
        "images": record["images"],
    }


def board_rows(runs: Sequence[RunFolder]) -> dict[str, dict[tuple[str, str], Row]]:
    """The rows of each suite's board and of the overall one, keyed by the run and its suite record."""
    results = {run: run.results() for run in runs}
    attacks = [result for found in results.values() for name, result in found.items() if name != CLEAN]
    newest = {result["attack"]: result["version"] for result in sorted(attacks, key=lambda result: result["created"])}
    boards: dict[str, dict[tuple[str, str], Row]] = {}
    for run, found in results.items():
        clean = found.pop(CLEAN)
        for name, suite in run.suites().items():
            columns = {column: [found[result]] if result else [] for column, result in suite["columns"].items()}
            if any(columns.values()):
                row = _row(run, clean, columns, suite["options"], newest)
                boards.setdefault(suite["suite"], {})[run.name, name] = row
        if any(result["ranks"] for result in found.values()):
            columns = {}
            for result in found.values():
                columns.setdefault(column_of(result), []).append(result)
            boards.setdefault(OVERALL, {})[run.name, OVERALL] = _row(run, clean, columns, (), newest)
    return boards
