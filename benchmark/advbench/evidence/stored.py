"""A row's adversarial images, which its run keeps only as changes to the test images."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advbench.base.errors import require
from advbench.data.image_set import ArrayImages
from advbench.leaderboard.lookup import Families, find_run
from advbench.results.stored_result import StoredResult
from advbench.results.worst_case import chosen_results, flattened


def adversarial_images(row: str | Path, images: Any, out: str | Path = ".") -> Tensor:
    """The worst image on record for each of the row's test `images`, which must be given in their order."""
    from advbench.runs.behaviour import image_keys

    run, families = find_run(row, Path(out)), Families()
    own, results = families.records(run)[0], flattened(families.pooled(run))
    count = run.record["n"]
    test_set = ArrayImages.checked(images[:count], torch.zeros(len(images[:count]), dtype=torch.long))
    found = test_set.batch(range(count))[0].cpu()
    is_same = len(found) == count and own.clean.get("keys") in (None, image_keys(found))
    require(is_same, f"These are not the {count:,} test images of {run.name}, in their order.")
    chosen = torch.from_numpy(chosen_results(results)) if results else None
    for place, result in enumerate(results):
        stored = StoredResult(result["run"], result["name"])
        wins = (chosen == place) & torch.from_numpy(result["scores"] < own.clean["scores"])
        for rows in stored.chunks(min(count, result["run"].record["n"])):
            if len(places := wins[rows.start : rows.stop].nonzero()[:, 0]):
                found[rows.start + places] = stored.images(rows, test_set)[places]
    return found
