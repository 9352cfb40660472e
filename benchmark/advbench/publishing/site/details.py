"""What a row's page takes from its run folder. Any part may be absent: published records often have no images."""

import base64
import io
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from advbench.base.errors import InputError
from advbench.base.numbers import ANY_RADIUS
from advbench.base.storage import read_record
from advbench.results.run_files import data_files
from advbench.results.run_folder import CLEAN, RunFolder
from advbench.results.run_records import Result, RunRecords
from advbench.results.schema import BROUGHT, without_folders
from advbench.results.statistics import by_class
from advbench.results.stored_images import stored_images, whole_images
from advbench.results.worst_case import chosen_results, column_of, flattened, pooled, worst_scores

USUAL_EXAMPLES = 6
LARGE_GAP = 5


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
        self._has_no_radius = self.record["eps"] == ANY_RADIUS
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
                "about": str(result.get("about") or ""),
                "aliases": sorted(self._aliases(result)),
                "options": result.get("options") or {},
                "passes": result["passes"] / result["run"].record["n"],
                "seconds": result["seconds"],
                "other": None if result["run"] == self.run else result["run"].record,
            }

    def _aliases(self, result: Result) -> set[str]:
        named = (
            (column, suite["suite"])
            for suite in self.own.suites.values()
            for column, name in suite["columns"].items()
            if name == result["name"]
        )
        return {f"{column} in the {suite} suite" for column, suite in named if column != column_of(result)}

    def reason(self) -> str:
        """Whether the best white-box attack is far ahead of the next, and which views it needed."""
        seeing = [
            each
            for each in self.results
            if not each.get("black_box", False) and each["run"] == self.run and each["attack"] not in BROUGHT
        ]
        if not seeing or self._has_no_radius:
            return ""
        accuracy = {column_of(each): 100 * each["scores"].mean() for each in seeing}
        best = min(seeing, key=lambda each: each["scores"].mean())
        views = ", ".join(
            f"{name} ({count:,})"
            for name, count in dict(best.get("found_by") or {}).items()
            if count and name != "model"
        )
        close = min((each for each in seeing if each is not best), key=lambda each: each["scores"].mean(), default=None)
        sentences = []
        if close and accuracy[column_of(close)] > accuracy[column_of(best)] + LARGE_GAP:
            sentences.append(
                f"{column_of(best)} leaves {accuracy[column_of(best)]:.1f}%, where the next best attack, "
                f"{column_of(close)}, leaves {accuracy[column_of(close)]:.1f}%. "
                "So the higher figures show attacks that the model misleads, and not robustness."
            )
        if views:
            sentences.append(
                f"{column_of(best)} took gradients from differentiable stand-ins for the model. "
                f"The images that each broke first: {views}. The real model was scored on all of them."
            )
        return " ".join(sentences)

    def commands(self) -> list[tuple[str, str]]:
        """Each with what it gives. The first gives the lowest figure that this run's own attacks reach."""
        by_command: dict[str, tuple[str, list[Result]]] = {}
        for suite in self.own.suites.values():
            results = [self.own.attacks[name] for name in suite["columns"].values() if name in self.own.attacks]
            by_command[_public(suite["command"])] = suite["suite"], results
        if self._has_no_radius or not by_command:
            return [("This row", command) for command in by_command]

        @cache
        def accuracy(*commands: str) -> float:
            return _accuracy([result for each in commands for result in by_command[each][1]] or [self.own.clean])

        ordered = sorted(by_command, key=accuracy)
        needed = ordered[:1]
        for command in ordered[1:]:
            needed += [command] * (accuracy(*needed, command) < accuracy(*needed))
        is_all = not self.results or accuracy(*needed) <= _accuracy(self.results) + 1e-9
        title = f"The worst case{'' if is_all else ' of its own attacks'}, {accuracy(*needed):.1f}%"
        others = [each for each in ordered if [each] != needed]
        return [
            (title, " &&\n".join(needed)),
            *((f"The {by_command[each][0]} suite alone, {accuracy(each):.1f}%", each) for each in others),
        ]

    def classes(self) -> list[ClassScore]:
        if not self.results or self._has_no_radius:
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


def _accuracy(results: Sequence[Result]) -> float:
    return float(100 * worst_scores(results).mean())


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
