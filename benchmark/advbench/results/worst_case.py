"""The worst case, image by image, over every attack on one model."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from advbench.results.run_folder import RunFolder
from advbench.results.run_records import Result, RunRecords, checked_record, is_random
from advbench.results.schema import attack_column
from advbench.results.statistics import worst_choice


def family_of(run: RunFolder) -> str:
    """Runs of one family attack the same model on the same images and threat, so a break in one holds in all."""
    record = checked_record(run)
    parts = [record["model_key"], record["images"], record["dataset"], record["norm"], float(record["eps"])]
    return repr([*parts, record["judge"].get("version"), record.get("threat_key")])


def column_of(result: Result) -> str:
    return attack_column(f"{result['attack']}@{result['view']}" if result["view"] else result["attack"])


def pooled(family: Iterable[RunRecords]) -> dict[str, list[Result]]:
    """Every attack on record for a family, by column."""
    columns: dict[str, list[Result]] = {}
    for records in family:
        for result in records.attacks.values():
            columns.setdefault(column_of(result), []).append(result)
    return dict(sorted(columns.items()))


def flattened(columns: Mapping[str, Sequence[Result]]) -> list[Result]:
    return list({id(result): result for group in columns.values() for result in group}.values())


def chosen_results(results: Sequence[Result]) -> np.ndarray:
    """For each image, the place of the result that did best on it. Every result already covers the clean image."""
    scores = [result["scores"] for result in results]
    return worst_choice(scores, [result["selection" if is_random(result) else "scores"] for result in results])


def worst_scores(results: Sequence[Result]) -> np.ndarray:
    if len(results) == 1:
        return np.asarray(results[0]["scores"])
    return np.array([result["scores"] for result in results])[chosen_results(results), range(len(results[0]["scores"]))]
