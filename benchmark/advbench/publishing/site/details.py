"""What a row's page takes from its run folder. Any part may be absent: published records often have no images."""

import base64
import io
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from advbench.base.errors import InputError
from advbench.results.run_files import data_files
from advbench.results.run_folder import CLEAN, RunFolder
from advbench.results.run_records import Result, RunRecords
from advbench.results.schema import without_folders
from advbench.results.worst_case import chosen_results, column_of, flattened, pooled, worst_scores

USUAL_EXAMPLES = 6


class ClassScore(NamedTuple):
    name: str
    images: int
    clean: float
    worst: float


class Example(NamedTuple):
    """`pictures` holds a data URI under each of "original", "change" and "adversarial", or under the last alone."""

    place: int
    label: str
    prediction: str
    attack: str
    pictures: dict[str, str]


class Details:
    def __init__(self, run: RunFolder, family: Sequence[RunRecords]) -> None:
        self.run, self.record = run, run.record
        self.own = next(records for records in family if records.run == run)
        self.results = flattened(pooled(family))
        self.labels = np.asarray(self.record["labels"], dtype=int)
        self.commands = list(dict.fromkeys(_public(suite["command"]) for suite in self.own.suites.values()))
        self.has_model = run.model_path.is_dir()
        self.has_images = (run.path / "images").is_dir()

    def class_name(self, label: int) -> str:
        names = self.record.get("class_names") or []
        return str(names[label]) if 0 <= label < len(names) else f"class {label}" if label >= 0 else "no class"

    def attacks(self) -> Iterator[dict[str, Any]]:
        for result in sorted(self.results, key=lambda each: each["scores"].mean()):
            yield {
                "name": column_of(result),
                "accuracy": 100 * result["scores"].mean(),
                "version": result["version"],
                "options": result.get("options") or {},
                "passes": result["passes"] / len(self.labels),
                "seconds": result["seconds"],
                "seed": None if result["run"] == self.run else result["run"].record["seed"],
            }

    def classes(self) -> list[ClassScore]:
        if not self.results:
            return []
        present, places, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        scores = self.own.clean["scores"], worst_scores(self.results)
        clean, worst = ((100 * np.bincount(places, each) / counts).tolist() for each in scores)
        return list(map(ClassScore, map(self.class_name, present.tolist()), counts.tolist(), clean, worst))

    def examples(self, count: int | None) -> list[Example]:
        """The first images that the model gets right and an attack breaks."""
        if count is None:
            count = USUAL_EXAMPLES if self.record.get("public_data") else 0
        if not (count and self.results and self.has_images):
            return []
        choice = chosen_results(self.results)
        broken = np.flatnonzero((self.own.clean["scores"] > 0.5) & (worst_scores(self.results) < 0.5))
        stored = _StoredImages()
        examples = (self._example(int(place), self.results[choice[place]], stored) for place in broken[:count])
        return list(filter(None, examples))

    def _example(self, place: int, result: Result, stored: "_StoredImages") -> Example | None:
        adversarial, original = stored.get(result["run"], result["name"], place), stored.get(self.run, CLEAN, place)
        if adversarial is None:
            return None
        pictures = {"adversarial": adversarial}
        if original is not None and original.shape == adversarial.shape:
            change = adversarial - original
            pictures = {"original": original, "change": 0.5 + change / (2 * np.abs(change).max() + 1e-12), **pictures}
        names = self.class_name(int(self.labels[place])), self.class_name(int(result["predictions"][place]))
        return Example(place, *names, column_of(result), {kind: _data_uri(each) for kind, each in pictures.items()})


def _public(command: str) -> str:
    try:
        return shlex.join(without_folders(f"={word}")[1:] for word in shlex.split(command))
    except ValueError:
        return "advbench run …"


class _StoredImages:
    """Single images out of the chunks, read without torch."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[RunFolder, str], Mapping[int, Path]] = {}

    def get(self, run: RunFolder, result: str, place: int) -> np.ndarray | None:
        from safetensors import SafetensorError, safe_open

        if (run, result) not in self._chunks:
            paths = (path for path in run.chunk_paths(result) if path.stem.isdecimal() and not path.is_symlink())
            self._chunks[run, result] = {int(path.stem): path for path in paths}
        start = max((start for start in self._chunks[run, result] if start <= place), default=None)
        if start is None:
            return None
        path = self._chunks[run, result][start]
        try:
            with safe_open(path, "np") as file:
                images = file.get_slice("images")
                held = len(images.get_shape()) == 4 and place - start < images.get_shape()[0]
                return images[place - start : place - start + 1][0] if held else None
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it, or publish with --examples 0.") from None


def _data_uri(image: np.ndarray) -> str:
    from PIL import Image

    pixels = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0)
    Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)).save(png := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def analyses_in(folder: Path) -> dict[str, dict[str, Path]]:
    """Each analysis in a run folder, with its files by suffix."""
    found: dict[str, dict[str, Path]] = {}
    for path in data_files(folder / "analyses"):
        if path.parent.name == "analyses" and path.suffix in (".png", ".csv", ".txt"):
            found.setdefault(path.stem, {})[path.suffix] = path
    return found
