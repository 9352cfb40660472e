"""A break is a fact about an image, so every one on record for the same weights is tried on a run's model.

Boards share breaks between runs of one model from the records alone. What is left for here needs the judge: the images
of edited code, of another threat, or of a run that does not say which test images it had.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advbench.base.digests import digest
from advbench.base.errors import InputError
from advbench.base.numbers import ANY_RADIUS
from advbench.evaluation.chunks import chunks_of
from advbench.evaluation.evaluator import Evaluator
from advbench.leaderboard.row_cache import runs_with_weights
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import Result, RunRecords
from advbench.results.schema import DISPUTE, ON_RECORD
from advbench.results.stored_result import StoredResult
from advbench.results.worst_case import family_of, is_same_test, reach, worst_scores
from advbench.runs.brought_images import Brought
from advbench.threats.threat import Threat, per_image


def try_known_breaks(out: Path, run: RunFolder, threat: Threat, code: str, evaluator: Callable[[], Evaluator]) -> None:
    if not (others := [other for other in runs_with_weights(out, run.record["weights"]) if other.name != run.name]):
        return
    own = RunRecords.of(run)
    lowest = worst_scores([own.clean, *own.attacks.values()])
    for source, result in sorted(_untried(own, others), key=lambda pair: pair[1]["attack"] != DISPUTE):
        is_dispute = result["attack"] == DISPUTE and source.run.record["norm"] == run.record["norm"]
        kind, key = DISPUTE if is_dispute else ON_RECORD, _key(source, result)
        # A dispute is shown whole, even where the run's own attacks have caught up with it.
        hopeful = own.clean["scores"] if kind == DISPUTE else lowest
        # Records often travel without their images.
        with suppress(InputError):
            brought = _judged(source, result, hopeful, evaluator(), threat)
            if brought and (brought.result["scores"] < hopeful).any():
                options = (result.get("options") or {}) if kind == DISPUTE else {"from": source.run.name}
                brought.record(
                    run, f"{kind}-{key[:12]}", {"attack": kind, "options": options, "code_key": code, "source": key}
                )
                lowest = np.minimum(lowest, brought.result["scores"])
            run.mark(key).touch()


def _key(source: RunRecords, result: Result) -> str:
    """Images that were handed on from run to run keep the key of where they were found."""
    return str(result.get("source") or digest(source.run.name, result["name"]))


def _untried(own: RunRecords, others: list[RunFolder]) -> Iterator[tuple[RunRecords, Result]]:
    ours, held = own.run.record, {_key(own, result) for result in own.attacks.values()}
    for other in others:
        theirs, count = other.record, min(other.record["n"], ours["n"])
        # Models with no weights of their own all have the same digest of them.
        is_kin = ours["parameters"] or theirs["defense"] == ours["defense"] or theirs["model_key"] == ours["model_key"]
        if (
            not is_kin
            or not _may_fit(theirs, ours)
            or theirs["labels"][:count] != ours["labels"][:count]
            or not (other.path / "images").is_dir()
        ):
            continue
        with suppress(InputError):
            source, is_family = RunRecords.of(other), other.counts and family_of(other) == family_of(own.run)
            for result in source.attacks.values():
                is_placed = own.clean.get("keys") and source.clean.get("keys") and result.get("sizes") is not None
                is_pooled = is_family and ((is_placed and reach(theirs, ours)) or is_same_test(other, own.run))
                if (
                    not is_pooled
                    and _key(source, result) not in held
                    and not own.run.mark(_key(source, result)).exists()
                ):
                    yield source, result


def _may_fit(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """Whichever break is tried first would stand for the smallest, so a search for those takes only its own kind."""
    return ours["eps"] != ANY_RADIUS or ours["norm"] == theirs["norm"]


def _judged(
    source: RunRecords, result: Result, lowest: np.ndarray, evaluator: Evaluator, threat: Threat
) -> Brought | None:
    test_set, stored = evaluator.test_set, StoredResult(source.run, result["name"])
    count = min(len(test_set), source.run.record["n"])
    wanted = (result["scores"] < source.clean["scores"])[:count] & (lowest[:count] > 0)
    if not wanted.any():
        return None

    def propose(rows: range, originals: Tensor) -> tuple[Tensor, Tensor]:
        places = torch.from_numpy(np.flatnonzero(wanted[rows.start : rows.stop])).to(originals.device)
        if not len(places) or (images := stored.images(rows, test_set)).shape != originals.shape:
            return places[:0], originals[:0]
        images, originals = images.to(originals.device)[places].float().nan_to_num(0), originals[places]
        # An image that lies just outside this ball is likely to stay a break once it is brought inside.
        if not (inside := threat.contains(images, originals)).all():
            images = torch.where(per_image(inside), images, threat.snap(threat.project(images, originals), originals))
        admitted = threat.contains(images, originals)
        return places[admitted], images[admitted]

    rest = [range(max(count, rows.start), rows.stop) for rows in chunks_of(test_set) if rows.stop > count]
    return Brought(evaluator, threat, [*stored.chunks(count), *rest], propose)
