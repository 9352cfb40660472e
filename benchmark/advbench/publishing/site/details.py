"""What a row's page takes from its run folder. Any part may be absent: published records often have no images."""

import base64
import io
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from advbench.base.errors import InputError
from advbench.base.storage import read_record
from advbench.results.run_files import data_files
from advbench.results.run_folder import CLEAN, RunFolder
from advbench.results.run_records import Result, RunRecords
from advbench.results.schema import without_folders
from advbench.results.statistics import by_class
from advbench.results.stored_images import stored_images, whole_images
from advbench.results.worst_case import chosen_results, column_of, flattened, pooled, worst_scores

USUAL_EXAMPLES = 6


class ClassScore(NamedTuple):
    name: str
    images: int
    clean: float
    worst: float


class Example(NamedTuple):
    """`pictures` holds a data URI under each of "original", "change" and "adversarial"."""

    place: int
    label: str
    prediction: str
    attack: str
    pictures: dict[str, str]


class Details:
    def __init__(self, own: RunRecords, family: Sequence[RunRecords]) -> None:
        self.own, self.run, self.record = own, (run := own.run), own.run.record
        self.results = flattened(pooled(own, family))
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
                "passes": result["passes"] / result["run"].record["n"],
                "seconds": result["seconds"],
                "other": None if result["run"] == self.run else result["run"].record,
            }

    def classes(self) -> list[ClassScore]:
        if not self.results:
            return []
        clean, worst = (by_class(each, self.labels) for each in (self.own.clean["scores"], worst_scores(self.results)))
        counts = Counter(self.labels.tolist())
        return [ClassScore(self.class_name(each), counts[each], 100 * clean[each], 100 * worst[each]) for each in clean]

    def history(self) -> list[dict[str, Any]]:
        """The log of the training. Format 1 keeps it only with the checkpoint."""
        checkpoint = self.run.model_path / "model.json"
        history = (
            self.record if "history" in self.record or not checkpoint.is_file() else read_record(checkpoint)
        ).get("history")
        with suppress(TypeError, KeyError, ValueError):
            fields = ("loss", "clean", "many_steps")
            return [
                {"number": place, **{name: float(each[name]) for name in fields}}
                for place, each in enumerate(history or (), 1)
            ]
        return []

    def examples(self, count: int | None) -> list[Example]:
        """The first images that the model gets right and an attack breaks."""
        if count is None:
            count = USUAL_EXAMPLES if self.record.get("public_data") else 0
        if not (count and self.results and self.has_images):
            return []
        if (originals := _chunk(self.run, CLEAN, 0, whole_images)) is None:
            return []
        choice = chosen_results(self.results)
        broken = np.flatnonzero((self.own.clean["scores"] > 0.5) & (worst_scores(self.results) < 0.5))
        places = broken[broken < len(originals)][:count].tolist()
        return list(filter(None, (self._example(each, self.results[choice[each]], originals) for each in places)))

    def _example(self, place: int, result: Result, originals: np.ndarray) -> Example | None:
        run, name = result["run"], result["name"]
        starts = [int(path.stem) for path in run.chunk_paths(name) if path.stem.isdecimal()]
        start = max((start for start in starts if start <= place), default=0)
        images = _chunk(run, name, start, partial(stored_images, originals=originals[start : place + 1]))
        if images is None or images.shape != originals[start : place + 1].shape:
            return None
        change = images[-1] - originals[place]
        scaled = 0.5 + change / (2 * np.abs(change).max() + 1e-12)
        pictures = {"original": originals[place], "change": scaled, "adversarial": images[-1]}
        names = self.class_name(int(self.labels[place])), self.class_name(int(result["predictions"][place]))
        return Example(place, *names, column_of(result), {kind: _data_uri(each) for kind, each in pictures.items()})


def _public(command: str) -> str:
    try:
        return shlex.join(without_folders(f"={word}")[1:] for word in shlex.split(command))
    except ValueError:
        return "advbench run …"


def _chunk(run: RunFolder, result: str, start: int, read: Callable[[Path], np.ndarray | None]) -> np.ndarray | None:
    path = run.chunk_path(result, start)
    try:
        return read(path) if path.is_file() and not path.is_symlink() else None
    except InputError as error:
        raise InputError(f"{error} Or publish with --examples 0.") from None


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
