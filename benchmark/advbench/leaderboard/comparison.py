"""Compare two rows image by image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from advbench.base.errors import InputError, require, unknown
from advbench.base.numbers import ANY_RADIUS, format_eps, parse_number
from advbench.leaderboard.lookup import Families, ambiguous, find_runs
from advbench.leaderboard.rows import rows_of_run
from advbench.results.flags import meaning
from advbench.results.run_folder import CLEAN, IDENTIFYING_FIELDS, RunFolder
from advbench.results.run_records import RunRecords, checked_record
from advbench.results.schema import ON_RECORD, OVERALL, UNRELIABLE, is_unreliable, method_of, percent
from advbench.results.statistics import paired_interval, sign_flip_test, welch_over_seeds
from advbench.results.worst_case import flattened, worst_scores

WORST = "worst"


@dataclass(frozen=True)
class Comparison:
    """Accuracies are percentages. `difference` is A less B, and `low` and `high` are its 95% interval."""

    runs_a: list[str]
    runs_b: list[str]
    column: str
    n: int
    a: float
    b: float
    difference: float
    low: float
    high: float
    a_better: int
    """The number of images on which A scores higher."""
    b_better: int
    p_value: float
    tie: bool
    notes: list[str]
    about: str = "models"
    """With several seeds the claim is about "methods". Two runs of one method are only "seeds", and always a tie."""


def compare(
    a: str | Path, b: str | Path, out: str | Path = ".", *, column: str = WORST, eps: str | float | None = None
) -> Comparison:
    """The paired difference between two rows in `column`: the overall worst case, "clean", or one attack.

    Each row is a run folder, a run's name, or a defense's name, which stands for all its seeds.
    `eps` chooses among the radii of a defense that was attacked at several.
    """
    runs_a, runs_b = _comparable(_at_radius(a, Path(out), eps), _at_radius(b, Path(out), eps))
    families = Families()
    seeds_a, met_a = _scores(a, runs_a, column, families)
    seeds_b, met_b = _scores(b, runs_b, column, families)
    scores_a, scores_b = seeds_a.mean(0), seeds_b.mean(0)
    differences = scores_a - scores_b
    notes = []
    for name, only in ((a, met_a - met_b), (b, met_b - met_a)):
        if only:
            notes.append(f"Only {name} met {', '.join(sorted(only))}, so the two were not attacked alike.")
    for name, runs in ((a, runs_a), (b, runs_b)):
        overall = (rows_of_run(*families.records(run)).listed.get(OVERALL) for run in runs)
        if column != CLEAN and any(row and is_unreliable(row) for row in overall):
            raise InputError(f"{name} cannot be compared. {meaning(UNRELIABLE)}")
    about = "seeds" if _kind(runs_a[0]) == _kind(runs_b[0]) else "methods" if len(runs_a + runs_b) > 2 else "models"
    if len(runs_a + runs_b) > 2:
        low, high, p_value = welch_over_seeds(seeds_a, seeds_b)
        notes.append(f"The noise between seeds ({len(runs_a)} and {len(runs_b)}) is counted with that of the images.")
    else:
        (low, high), p_value = paired_interval(differences), sign_flip_test(differences)
    if about == "models":
        notes.append("This is about these two trained models. A claim about their methods needs several seeds.")
    return Comparison(
        [run.name for run in runs_a],
        [run.name for run in runs_b],
        column,
        len(differences),
        percent(scores_a.mean()),
        percent(scores_b.mean()),
        percent(differences.mean()),
        percent(low),
        percent(high),
        int((differences > 1e-9).sum()),
        int((differences < -1e-9).sum()),
        p_value,
        p_value >= 0.05 or about == "seeds",
        notes,
        about,
    )


def _at_radius(name: str | Path, out: Path, eps: str | float | None) -> list[RunFolder]:
    runs = find_runs(name, out)
    if eps is None:
        return [run for run in runs if checked_record(run)["eps"] != ANY_RADIUS] or runs
    wanted, radii = (
        format_eps(eps if "+" in str(eps) else parse_number(eps, "eps")),
        [format_eps(checked_record(run)["eps"]) for run in runs],
    )
    if wanted not in radii:
        raise unknown(f"radius for {name}", wanted, set(radii))
    return [run for run, radius in zip(runs, radii, strict=True) if radius == wanted]


def _setting(run: RunFolder) -> tuple[str, str, str]:
    require(checked_record(run)["eps"] != ANY_RADIUS, f"{run.name} has no radius to compare at. Name another run.")
    return run.record["images"], run.record["norm"], format_eps(run.record["eps"])


def _kind(run: RunFolder) -> tuple[Any, ...]:
    """What the seeds of one method share."""
    described = (run.record[key] for key in IDENTIFYING_FIELDS if key != "seed")
    return *_setting(run), *described, method_of(run.record | run.provenance())


def _comparable(*sides: Sequence[RunFolder]) -> list[list[RunFolder]]:
    """Each side's runs on images and a threat that the other side has too."""
    shared = set.intersection(*({_setting(run) for run in side} for side in sides))
    if not shared:
        described = (
            f"{run.name} has {run.record['n']} images of {run.record['dataset']} (digest {run.record['images'][:8]}) "
            f"at {run.record['norm']} {format_eps(run.record['eps'])}"
            for run, *_ in sides
        )
        raise InputError(
            f"A paired comparison needs the same images and threat, but {', and '.join(described)}. "
            "Run both with the same --dataset, --n, --norm and --eps."
        )
    if len(radii := sorted({eps for *_, eps in shared})) > 1:
        raise InputError(f"Both were attacked at {', '.join(map(format_eps, radii))}. Choose a radius with --eps.")
    return [[run for run in side if _setting(run) in shared] for side in sides]


def _scores(
    name: str | Path, runs: Sequence[RunFolder], column: str, families: Families
) -> tuple[np.ndarray, set[str]]:
    """The scores as seeds × images, and the attacks behind all of them."""
    if len({*map(_kind, runs)}) > 1 or len({run.record["seed"] for run in runs}) < len(runs):
        raise ambiguous(name, runs)
    if column == CLEAN:
        return np.array([RunRecords.of(run).clean["scores"] for run in runs]), set()
    scores, met = [], []
    for run in runs:
        columns = families.pooled(run)
        require(bool(columns), f"{run.name} has met no attack yet. Run one, or compare --column clean.")
        if column != WORST and column not in columns:
            raise unknown(f"column of {run.name}", column, [WORST, CLEAN, *columns])
        columns = columns if column == WORST else {column: columns[column]}
        scores.append(worst_scores(flattened(columns)))
        attacks = {key: group for key, group in columns.items() if key != ON_RECORD}
        met.append({f"{key} (version {result['version']})" for key, group in attacks.items() for result in group})
    return np.array(scores), set.intersection(*met)
