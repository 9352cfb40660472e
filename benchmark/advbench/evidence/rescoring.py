"""Score a run's stored images again, and say where the records disagree."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from advbench.base.errors import InputError
from advbench.base.randomness import Randomness
from advbench.evaluation.chunks import chunks_of
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.judge import SCORING_DRAWS, SELECTION_DRAWS, check_candidates
from advbench.results.run_files import checksum
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import Result, is_random
from advbench.results.stored_result import StoredResult
from advbench.runs.behaviour import image_keys
from advbench.threats.threat import Threat

SIGMAS = 6


@dataclass
class Rescoring:
    """`problems` fail the run. `ties` counts the images that were let through as ties."""

    evaluator: Evaluator
    threat: Threat
    problems: list[str] = field(default_factory=list)
    images: int = 0
    ties: int = 0
    largest_change: float = 0.0

    def __post_init__(self) -> None:
        with self.evaluator.running():
            self.replays = self.evaluator.judge.replays(self.evaluator.host.images[:1])

    def clean(self, result: Result) -> None:
        self._compare(result, ((rows, None) for rows in chunks_of(self.evaluator.test_set)))

    def attack(self, run: RunFolder, result: Result, clean: Result) -> None:
        try:
            self._compare(result, self._stored(run, result))
        except InputError as error:
            self.problems.append(f"{result['name']}: {str(error).removesuffix(' Nothing was scored.')}")
        if not is_random(result) and (result["scores"] > clean["scores"]).any():
            self.problems.append(f"{result['name']}: it counts an image as robust that is wrong without any attack.")

    def _stored(self, run: RunFolder, result: Result) -> Iterator[tuple[range, Tensor]]:
        stored, test_set = StoredResult(run, result["name"]), self.evaluator.test_set
        for rows in stored.chunks(len(test_set)):
            path = run.chunk_path(result["name"], rows.start)
            if checksum(path) != dict(result.get("checksums") or {}).get(path.name):
                self.problems.append(f"{result['name']}: {path.name} was changed after its images were scored.")
            yield rows, stored.images(rows, test_set)

    def _compare(self, result: Result, chunks: Iterator[tuple[range, Tensor | None]]) -> None:
        evaluator, wrong, fresh_scores = self.evaluator, [], []
        if is_random(result) != evaluator.judge.model.randomized:
            self.problems.append(f"{result['name']}: the record and the model disagree on whether the model is random.")
            return
        for rows, stored in chunks:
            originals, labels = evaluator.batch(rows)
            images = originals if stored is None else check_candidates(stored, originals, self.threat, "The record")
            self._check_claims_on_images(result, rows, originals, self.threat.size(images - originals).cpu().numpy())
            randomness = Randomness.for_images(originals, result.get("judge_seed", evaluator.seed))
            with evaluator.running():
                fresh = evaluator.judge.score(images, labels, randomness, originals)
                claimed = _claims(result, rows, evaluator.device)
                differs = (fresh.scores - claimed["scores"]).abs() > 1e-9
                if not self.replays:
                    differs = _beyond_chance(fresh.scores[:, None], claimed["scores"][:, None])
                else:
                    differs |= fresh.predictions != claimed["predictions"]
                    if "selection" in claimed:
                        differs |= (fresh.selection - claimed["selection"]).abs() > 0.5 / SELECTION_DRAWS
                    if len(doubted := differs.nonzero()[:, 0]):
                        claims = {name: values[doubted] for name, values in claimed.items()}
                        tied = self._within_rounding(images[doubted], labels[doubted], randomness[doubted], claims)
                        differs[doubted[tied]] = False
                        self.ties += int(tied.sum())
            wrong += (differs.nonzero()[:, 0] + rows.start).tolist()
            fresh_scores.append(fresh.scores.cpu())
            self.images += len(rows)
        scores, claimed_scores = torch.cat(fresh_scores), torch.from_numpy(result["scores"])
        if wrong or (not self.replays and _beyond_chance(scores[None], claimed_scores[None])):
            which = f" They disagree on {len(wrong)}, starting with image {wrong[0]}." if wrong else ""
            self.problems.append(
                f"{result['name']}: the record says {claimed_scores.mean():.2%}, and its images score "
                f"{scores.mean():.2%}.{which}"
            )

    def _check_claims_on_images(self, result: Result, rows: range, originals: Tensor, sizes: np.ndarray) -> None:
        """These decide which other rows a break counts for."""
        self.largest_change = max(self.largest_change, float(sizes.max()))
        if result.get("sizes") is not None and not np.allclose(
            result["sizes"][rows.start : rows.stop], sizes, 1e-4, 2e-7
        ):
            self.problems.append(f"{result['name']}: the sizes on record are not those of its images.")
        if result.get("keys") and str(result["keys"])[8 * rows.start : 8 * rows.stop] != image_keys(originals):
            self.problems.append(f"{result['name']}: the keys on record are not those of the test images.")

    def _within_rounding(
        self, images: Tensor, labels: Tensor, randomness: Randomness, claims: dict[str, Tensor]
    ) -> Tensor:
        """Which claims would come true if each tie between logits fell the right way."""
        logits = self.evaluator.judge.logits(images, randomness.fork("judge", "score"), SCORING_DRAWS)
        least, most = self._share_right(logits, labels)
        holds = (least - 1e-9 <= claims["scores"]) & (claims["scores"] <= most + 1e-9)
        classes, gaps = logits.shape[2], logits.amax(2, keepdim=True) - logits
        near = gaps <= self.evaluator.judge.tolerance(logits)[..., None]
        possible_votes, sure_votes = near.sum(0), (near & (near.sum(2, keepdim=True) == 1)).sum(0)
        predicted = claims["predictions"]
        votes = possible_votes.gather(1, predicted.clamp(0, classes - 1)[:, None])[:, 0]
        holds &= (predicted >= 0) & (predicted < classes) & (votes >= sure_votes.amax(1).clamp_min(1))
        if "selection" not in claims:
            return holds & (claims["scores"] == self.evaluator.goal.is_safe(predicted, labels))
        logits = self.evaluator.judge.logits(images, randomness.fork("judge", "select"), SELECTION_DRAWS)
        least, most = self._share_right(logits, labels)
        return holds & (least - 1e-6 <= claims["selection"]) & (claims["selection"] < most + 1 / SELECTION_DRAWS)

    def _share_right(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The share of draws that are right if every tie is lost, and if every tie is won."""
        behind, tolerance = self.evaluator.goal.margins(logits, labels), self.evaluator.judge.tolerance(logits)
        return (behind < -tolerance).double().mean(0), (behind <= tolerance).double().mean(0)


def _claims(result: Result, rows: range, device: torch.device) -> dict[str, Tensor]:
    names = (name for name in ("scores", "predictions", "selection") if result[name] is not None)
    return {name: torch.from_numpy(result[name][rows.start : rows.stop]).to(device) for name in names}


def _beyond_chance(fresh: Tensor, claimed: Tensor) -> Tensor:
    """For each line of scores, whether the two sums differ by more than two sets of independent draws would."""
    share = (fresh + claimed) / 2
    deviation = (2 * share * (1 - share) / SCORING_DRAWS).sum(1).sqrt()
    return (fresh - claimed).sum(1).abs() > SIGMAS * deviation + 1e-9
