"""A board's rows, derived from run records."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from advbench.errors import InputError
from advbench.records import CLEAN, RunFolder
from advbench.statistics import interval, worst_choice
from advbench.storage import slug

LEADING = ("defense", "options", "arch", "parameters", "recipe", "dataset", "norm", "eps", "seed", "n", "clean")
TRAILING = (
    *("worst", "worst_low", "worst_high", "flags", "passes", "train_seconds", "attack_seconds", "run"),
    *("suite", "versions", "images", "model_key"),
)
VERSION_COLUMN = "format_version"
OVERALL = ""
DISPUTE = "dispute"
"""The column of images that somebody brought to `judge`."""
Row = dict[str, Any]
Result = Mapping[str, Any]

_FIXED = frozenset((*LEADING, *TRAILING, VERSION_COLUMN))
_RECORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("defense", "options", "arch", "recipe", "dataset", "norm", "images", "model_key"), str),
    **dict.fromkeys(("seed", "n", "parameters"), int),
    **dict.fromkeys(("flags", "labels"), list),
    **dict.fromkeys(("judge", "request"), dict),
    "eps": int | float,
    "train_seconds": int | float | None,
}
_RESULT_TYPES: dict[str, Any] = {
    **dict.fromkeys(("attack", "created"), str),
    **dict.fromkeys(("flags", "scores", "predictions"), list),
    **dict.fromkeys(("passes", "seconds"), int | float),
    "selection": list | None,
}
_ATTACK_TYPES: dict[str, Any] = {**_RESULT_TYPES, "view": str, "version": str, "ranks": bool}
_SUITE_TYPES: dict[str, Any] = {"suite": str, "columns": dict, "options": list, "command": str}


def attack_columns(rows: Iterable[Row]) -> list[str]:
    return [name for name in dict.fromkeys(name for row in rows for name in row) if name not in _FIXED]


def attacks_met(row: Row) -> list[str]:
    return [name for name, value in row.items() if name not in _FIXED and value is not None]


def file_name_of(run: str) -> str:
    """A run's name if it is safe in a path, as those that advbench gives are. A board can name anything."""
    if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,120}", run):
        return run
    return f"{slug(run)}-{hashlib.sha256(run.encode(errors='replace')).hexdigest()[:8]}"


def on_one_line(text: str) -> str:
    """Spreadsheets pad cells and swap one kind of space for another, so a board holds only single plain ones."""
    return " ".join(text.split())


def percent(fraction: Any) -> float:
    return round(100 * float(fraction), 4)


def chosen_results(results: Sequence[Result]) -> np.ndarray:
    """For each image, the place of the result that did best on it. Every result already covers the clean image."""
    scores = [result["scores"] for result in results]
    return worst_choice(scores, [result["selection" if is_random(result) else "scores"] for result in results])


def is_random(result: Result) -> bool:
    return result["selection"] is not None


def worst_scores(results: Sequence[Result]) -> np.ndarray:
    if len(results) == 1:
        return np.asarray(results[0]["scores"])
    return np.array([result["scores"] for result in results])[chosen_results(results), range(len(results[0]["scores"]))]


def _column(name: str) -> str:
    return f"{name} (attack)" if name in _FIXED else name


def column_of(result: Result) -> str:
    return _column(f"{result['attack']}@{result['view']}" if result["view"] else result["attack"])


class Findings(NamedTuple):
    """A run's records, read and checked. Scores are arrays, and each result knows its `name` and its `run`."""

    run: RunFolder
    clean: Result
    attacks: dict[str, Result]
    suites: dict[str, Mapping[str, Any]]

    @classmethod
    def of(cls, run: RunFolder) -> "Findings":
        checked_record(run)
        # A suite record is written after its results, so reading it first never finds one of them missing.
        suites, results = run.suites(), run.results()
        if CLEAN not in results:
            raise InputError(f"{run.result_path(CLEAN)} is missing. Restore it, or delete {run.path} and run again.")
        for name, result in results.items():
            _check_types(result, _RESULT_TYPES if name == CLEAN else _ATTACK_TYPES, run.result_path(name))
            result.update(_per_image(result, run.record["n"], run.result_path(name)), name=name, run=run)
        for name, suite in suites.items():
            _check_types(suite, _SUITE_TYPES, f"The suite record {name} of {run.path}")
        return cls(run, results.pop(CLEAN), dict(results), dict(suites))

    def is_tuned(self, result: Result) -> bool:
        """Whether the attack ran with options other than its defaults."""
        users = (suite for suite in self.suites.values() if result["name"] in suite["columns"].values())
        return any(str(option).startswith(f"{result['attack']}.") for suite in users for option in suite["options"])


def _check_types(record: Mapping[str, Any], types: Mapping[str, Any], where: Any) -> None:
    for name, kind in types.items():
        if not isinstance(record.get(name, ...), kind):
            raise InputError(f"{where} is damaged: its {name!r} is missing or of the wrong type. Restore or delete it.")


def checked_record(run: RunFolder) -> dict[str, Any]:
    _check_types(run.record, _RECORD_TYPES, run.record_path)
    if not 0 < run.record["n"] == len(run.record["labels"]) or not 0 <= run.record["eps"] < np.inf:
        raise InputError(f"{run.record_path} is damaged: its n, labels or eps cannot be right. Restore or delete it.")
    return run.record


def _per_image(result: Result, count: int, where: Any) -> dict[str, np.ndarray]:
    names = ("scores", "predictions", *(["selection"] if is_random(result) else []))
    try:
        arrays = {name: np.array(result[name], dtype=int if name == "predictions" else float) for name in names}
    except (TypeError, ValueError, OverflowError):
        arrays = {"scores": np.empty(0)}
    if any(array.shape != (count,) for array in arrays.values()) or not (abs(arrays["scores"] - 0.5) <= 0.5).all():
        raise InputError(f"{where} is damaged: it needs a score in [0, 1] for each of {count} images. Restore it.")
    return arrays


def family_of(run: RunFolder) -> str:
    """Runs of one family attack the same model on the same images and threat, so a break in one holds in all."""
    record = checked_record(run)
    parts = [record["model_key"], record["images"], record["dataset"], record["norm"], float(record["eps"])]
    return repr([*parts, record["judge"].get("version")])


def pooled(family: Iterable[Findings]) -> dict[str, list[Result]]:
    """Every attack on record for a family, by column."""
    columns: dict[str, list[Result]] = {}
    for findings in family:
        for result in findings.attacks.values():
            columns.setdefault(column_of(result), []).append(result)
    return dict(sorted(columns.items()))


def flattened(columns: Mapping[str, Sequence[Result]]) -> list[Result]:
    return list({id(result): result for group in columns.values() for result in group}.values())


def _row(own: Findings, suite: str, columns: Mapping[str, Sequence[Result]], options: Sequence[str] = ()) -> Row:
    results, record = flattened(columns), own.run.record
    worst, spent = worst_scores(results), (own.clean, *results)
    flags = {*record["flags"], *(flag for result in spent for flag in result["flags"])}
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


def family_rows(family: Sequence[Findings]) -> dict[str, dict[str, Row]]:
    """The rows of each run of one family, by the name of their suite record. The overall row's name is OVERALL."""
    everything = pooled(family)
    ranking = [not own.is_tuned(result) for own in family for result in own.attacks.values() if result["ranks"]]
    rows: dict[str, dict[str, Row]] = {own.run.name: {} for own in family}
    for own in family:
        for name, suite in own.suites.items():
            named = {_column(column): result for column, result in suite["columns"].items()}
            # A deleted result would make the row flatter its model, so there is no row until the attack is run again.
            if any(named.values()) and all(str(result) in own.attacks for result in filter(None, named.values())):
                columns = {column: [own.attacks[result]] if result else [] for column, result in named.items()}
                rows[own.run.name][name] = _row(own, suite["suite"], columns, suite["options"])
        if ranking:
            row = _row(own, OVERALL, everything)
            rows[own.run.name][OVERALL] = row if any(ranking) else flagged(row, ["custom-attack-options"])
    return rows


def flagged(row: Row, flags: Iterable[str]) -> Row:
    return row | {"flags": " ".join(sorted({*row["flags"].split(), *flags}))}
