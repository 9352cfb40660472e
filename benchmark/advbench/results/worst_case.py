"""The worst case, image by image, over every attack on one model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from advbench.base.numbers import ANY_RADIUS, parse_number
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import Result, RunRecords, checked_record, is_random, same_images
from advbench.results.schema import BROUGHT, DISPUTE, ON_RECORD, attack_column
from advbench.results.statistics import worst_choice

Columns = dict[str, list[Result]]


def family_of(run: RunFolder) -> str:
    """Runs of one family attack one model, so a break in one holds in all that admit it."""
    record = checked_record(run)
    return repr(
        [
            run.shared_model_key,
            record["judge"].get("version"),
            record.get("threat_key"),
            record.get("goal") or {},
        ]
    )


def is_same_test(first: RunFolder, second: RunFolder) -> bool:
    return all(first.record[name] == second.record[name] for name in ("images", "dataset", "norm", "eps"))


def reach(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> float:
    """The largest change under one run's norm that another run admits. It is 0 if the records cannot tell."""
    (their_norm, *their_limits), (our_norms, *our_limits) = (each["norm"].split(", ") for each in (theirs, ours))
    # A union's radii are joined by plus signs, as its norms are.
    radii = ours["eps"].split("+") if isinstance(ours["eps"], str) else [ours["eps"]]
    eps = dict(zip(our_norms.split("+") if len(radii) > 1 else [our_norms], radii, strict=False)).get(their_norm, 0)
    return _radius(eps) if set(our_limits) <= set(their_limits) else 0


def _radius(eps: float | str) -> float:
    return np.inf if eps == ANY_RADIUS else parse_number(eps, "A run's eps")


def twins_of(own: RunRecords, family: Iterable[RunRecords]) -> list[RunRecords]:
    """The run, and the listed ones that differ from it only in seed or name."""
    return [each for each in family if each.run == own.run or (each.run.is_listed and is_same_test(each.run, own.run))]


def column_of(result: Result) -> str:
    return attack_column(f"{result['attack']}@{result['view']}" if result["view"] else result["attack"])


def by_column(results: Iterable[Result]) -> Columns:
    columns: Columns = {}
    for result in results:
        columns.setdefault(column_of(result), []).append(result)
    return dict(sorted(columns.items()))


def pooled(own: RunRecords, family: Sequence[RunRecords]) -> Columns:
    """Every attack on record that counts for a run, by column."""
    twins = {each.run: each for each in twins_of(own, family)}
    results = [result for each in twins.values() for result in each.attacks.values()]
    carried = [result for each in family if each.run not in twins for result in _carried(each, own)]
    attacks = by_column(result for result in results if result["attack"] not in BROUGHT)
    return with_other_breaks(attacks, [*results, *carried], own.clean)


def with_other_breaks(columns: Columns, results: Iterable[Result], clean: Result) -> Columns:
    """Those results that add something join these columns as ON_RECORD. A dispute stays on show regardless."""
    present = flattened(columns)
    known = {id(result) for result in present}
    others = [result for result in results if id(result) not in known]
    if not others:
        return columns
    disputes = [result for result in others if result["attack"] == DISPUTE]
    lowest = np.min([_order(result) for result in (clean, *present, *disputes)], 0)
    adding = [result for result in others if (_order(result) < lowest).any()]
    return columns | {name: group for name, group in ((ON_RECORD, adding), (DISPUTE, disputes)) if group}


def _shared_sizes(source: RunRecords, own: RunRecords) -> Iterator[tuple[Result, np.ndarray, np.ndarray]]:
    """Each of another run's results, the images of it that this run has too and admits, and their changes' sizes."""
    theirs, ours = source.run.record, own.run.record
    count, is_same = min(theirs["n"], ours["n"]), theirs["images"] == ours["images"]
    if not (eps := reach(theirs, ours)):
        return
    shared = np.ones(count, bool) if is_same else same_images(source.clean, own.clean.get("keys", ""))
    if len(shared) != count:
        return
    shared &= np.equal(theirs["labels"][:count], ours["labels"][:count])
    for result in source.attacks.values():
        sizes = np.minimum(np.inf if result.get("sizes") is None else result["sizes"], _radius(theirs["eps"]))
        sizes = np.broadcast_to(sizes, theirs["n"])
        # The slack is the rounding of float32 pixels.
        rows = np.flatnonzero(shared & (sizes[:count] > 0) & (sizes[:count] <= eps * (1 + 2e-6) + 1.2e-7))
        yield result, rows, sizes[rows]


def _carried(source: RunRecords, own: RunRecords) -> Iterator[Result]:
    """Another run's results as this one sees them: clean, but for the images that it has too and that it admits."""
    for result, rows, _ in _shared_sizes(source, own):
        if is_random(result) == is_random(own.clean) and (_order(result)[rows] < _order(own.clean)[rows]).any():
            names = ("scores", "predictions", *(["selection"] if is_random(result) else []))
            arrays = {name: own.clean[name].copy() for name in names}
            for name, values in arrays.items():
                values[rows] = result[name][rows]
            yield {**result, **arrays, "sizes": None}


def smallest_breaks(own: RunRecords, family: Sequence[RunRecords]) -> np.ndarray:
    """For each image, the size of the smallest break on record: 0 if it is wrong anyway, and infinite if none."""
    radii = np.where(own.clean["scores"] > 0, np.inf, 0)
    for result, rows, sizes in (each for source in family for each in _shared_sizes(source, own)):
        radii[rows] = np.minimum(radii[rows], np.where(result["scores"][rows] == 0, sizes, np.inf))
    return radii


def _order(result: Result) -> np.ndarray:
    return np.asarray(result["selection" if is_random(result) else "scores"])


def flattened(columns: Mapping[str, Sequence[Result]]) -> list[Result]:
    return list({id(result): result for group in columns.values() for result in group}.values())


def chosen_results(results: Sequence[Result]) -> np.ndarray:
    """For each image, the place of the result that did best on it. Every result already covers the clean image."""
    return worst_choice([result["scores"] for result in results], [*map(_order, results)])


def worst_scores(results: Sequence[Result]) -> np.ndarray:
    if len(results) == 1:
        return np.asarray(results[0]["scores"])
    return np.array([result["scores"] for result in results])[chosen_results(results), range(len(results[0]["scores"]))]
