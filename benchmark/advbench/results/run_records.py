"""A run's records, read and checked."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from advbench.base.errors import InputError
from advbench.base.numbers import TEXT_RADIUS
from advbench.results.run_folder import CLEAN, RunFolder

Result = Mapping[str, Any]
_RECORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("defense", "options", "arch", "recipe", "dataset", "norm", "images", "model_key"), str),
    **dict.fromkeys(("seed", "n", "parameters"), int),
    **dict.fromkeys(("flags", "labels"), list),
    **dict.fromkeys(("judge", "request"), dict),
    "eps": int | float | str,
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


def is_random(result: Result) -> bool:
    return result["selection"] is not None


class RunRecords(NamedTuple):
    """A run's records, read and checked. Scores are arrays, and each result knows its `name` and its `run`."""

    run: RunFolder
    clean: Result
    attacks: dict[str, Result]
    suites: dict[str, Mapping[str, Any]]

    @classmethod
    def of(cls, run: RunFolder) -> "RunRecords":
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
        if "tuned" in result:
            return bool(result["tuned"])
        users = (suite for suite in self.suites.values() if result["name"] in suite["columns"].values())
        options = (str(option).partition("=")[0].rpartition(".") for suite in users for option in suite["options"])
        return any(owner == result["attack"] and name != "surrogate" for owner, _, name in options)


def records_that_count(run: RunFolder) -> RunRecords | None:
    """A damaged run that has been withdrawn stops nothing."""
    try:
        return RunRecords.of(run) if run.counts else None
    except InputError:
        if run.is_listed:
            raise
        return None


def _check_types(record: Mapping[str, Any], types: Mapping[str, Any], where: Any) -> None:
    for name, kind in types.items():
        if not isinstance(record.get(name, ...), kind):
            raise InputError(f"{where} is damaged: its {name!r} is missing or of the wrong type. Restore or delete it.")


def same_images(clean: Result, keys: str) -> np.ndarray:
    """For the first images that both have, whether a run's is the one with the same place among these keys."""
    known = [
        np.frombuffer(str(each).encode()[: len(str(each)) // 8 * 8], "S8") for each in (clean.get("keys", ""), keys)
    ]
    count = min(map(len, known))
    return known[0][:count] == known[1][:count]


def checked_record(run: RunFolder) -> dict[str, Any]:
    _check_types(run.record, _RECORD_TYPES, run.record_path)
    eps = run.record["eps"]
    is_radius = re.fullmatch(TEXT_RADIUS, eps) if isinstance(eps, str) else 0 <= eps < np.inf
    if not (0 < run.record["n"] == len(run.record["labels"]) and is_radius):
        raise InputError(f"{run.record_path} is damaged: its n, labels or eps cannot be right. Restore or delete it.")
    return run.record


def _per_image(result: Result, count: int, where: Any) -> dict[str, np.ndarray]:
    names = ("scores", "predictions", *(name for name in ("selection", "sizes") if result.get(name) is not None))
    try:
        arrays = {name: np.array(result[name], dtype=int if name == "predictions" else float) for name in names}
    except (TypeError, ValueError, OverflowError):
        arrays = {"scores": np.empty(0)}
    if any(array.shape != (count,) for array in arrays.values()) or not (abs(arrays["scores"] - 0.5) <= 0.5).all():
        raise InputError(f"{where} is damaged: it needs a score in [0, 1] for each of {count} images. Restore it.")
    return arrays
