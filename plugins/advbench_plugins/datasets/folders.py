"""Data sets in class folders: a user's own, ImageNet, ImageNet-100, and a list of images from one of them."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

import torch

from advbench import Dataset, ImageSet, InputError, Preprocessing, data_folder
from advbench_plugins.datasets.image_files import IMAGENET_CROP, ImageFiles, usual_form
from advbench_plugins.datasets.layout import (
    CLASS_LIST,
    SUFFIX,
    WORDNET_ID,
    Classes,
    Layout,
    class_list,
    find_classes,
    find_layout,
    images_in,
    read_lines,
)
from advbench_plugins.datasets.paths import PATH_EPS, is_sorted_by_class, name_of, no_training_split, shuffled

IMAGENET_EPS = {"linf": 4 / 255, "l2": 3.0, "l1": 255, "patch": 20}
HEADERS_SAMPLED = 500


class ClassFolders:
    def __init__(self, layout: Layout, classes: Classes) -> None:
        self.layout, self.classes = layout, classes
        self.is_imagenet = all(re.fullmatch(WORDNET_ID, name) for name in classes.names)

    def _names(self, folder: Path) -> list[str]:
        used = [name for name in self.layout.folders if name in self.classes.labels and (folder / name).is_dir()]
        names = sorted(image for name in used for image in images_in(folder / name, f"{name}/", (folder.resolve(),)))
        if not names:
            raise InputError(f"{folder} has no images of the listed classes. Check {CLASS_LIST}.")
        return names

    @cached_property
    def test_names(self) -> list[str]:
        return self._names(self.layout.test)

    @cached_property
    def form(self) -> tuple[Preprocessing, int]:
        """Taken from the test images for both splits, so that they agree."""
        sample = self.test_names[:: -(-len(self.test_names) // HEADERS_SAMPLED)]
        preprocessing, channels = usual_form([self.layout.test / name for name in sample], not self.is_imagenet)
        if self.is_imagenet:
            return IMAGENET_CROP if max(preprocessing.size) > 224 else preprocessing, 3
        return preprocessing, channels

    def images(self, folder: Path, names: Sequence[str], preprocessing: Preprocessing | None) -> ImageFiles:
        labels = torch.tensor([self.classes.labels[name.partition("/")[0]] for name in names])
        form = (preprocessing, 3) if preprocessing else self.form
        # Every published ImageNet figure ignores the EXIF orientation that a few of its files carry.
        upright = not self.is_imagenet
        return ImageFiles(folder, names, labels, len(self.classes.names), *form, self.classes.alphabetical, upright)

    def load(self, split: str, preprocessing: Preprocessing | None) -> ImageSet:
        if split == "test":
            return shuffled(self.images(self.layout.test, self.test_names, preprocessing))
        if self.layout.train is None:
            raise no_training_split(self.layout.test)
        return shuffled(self.images(self.layout.train, self._names(self.layout.train), preprocessing))

    def dataset(self, path: Path) -> Dataset:
        return Dataset(
            name_of(path),
            self.load,
            IMAGENET_EPS if self.is_imagenet else PATH_EPS,
            # Mirroring would spoil a folder of digits or road signs.
            augment=self.is_imagenet,
            class_names=self.classes.names,
            path=path,
            fingerprints=None if self.layout.train else ImageFiles.fingerprints,
        )


def _class_folders(path: Path) -> ClassFolders:
    layout = find_layout(path)
    is_imagenet100 = "imagenet100" in (path.name, layout.root.name)
    return ClassFolders(layout, _hundred_classes(layout) if is_imagenet100 else find_classes(layout))


def _hundred_classes(layout: Layout, listing: Path | None = None) -> Classes:
    """Labelled in sorted order, as torchvision labels a folder of just those classes."""
    listing = listing or class_list(layout)
    names = sorted(read_lines(listing) if listing else layout.folders)
    if len(names) != 100:
        raise InputError(
            f"{listing or layout.root} has {len(names)} classes, and ImageNet-100 has 100. "
            f"List their WordNet ids in {listing or layout.root / CLASS_LIST}, one a line."
        )
    if layout.train and (absent := set(names) - set(layout.folders)):
        raise InputError(f"{layout.root} has no folder for {min(absent)!r}, which {listing} lists.")
    return Classes.listed(names)


def open_folder(path: Path) -> Dataset:
    return _class_folders(path).dataset(path)


def _installed(name: str) -> ClassFolders:
    folder = data_folder() / name
    if not folder.is_dir():
        raise InputError(
            f"{name} cannot be downloaded. Put it in {folder}, or link it there, as val/WORDNET_ID/*.JPEG and, "
            "for training, train/WORDNET_ID/*.JPEG."
        )
    if name == "imagenet100" and [entry.name for entry in folder.glob("[!.]*")] == [CLASS_LIST]:
        layout = _installed("imagenet").layout
        return ClassFolders(layout, _hundred_classes(layout, folder / CLASS_LIST))
    return _class_folders(folder)


def imagenet(name: str, description: str) -> Dataset:
    folders = cache(lambda: _installed(name))
    return Dataset(name, lambda split, wanted: folders().load(split, wanted), IMAGENET_EPS, True, description)


def open_list(path: Path) -> Dataset:
    """The test images that a file names, from the folder that it is in or else from ImageNet."""
    lines = [line.replace("\\", "/") for line in read_lines(path)]
    first = glob.escape(PurePosixPath(lines[0]).name)
    is_beside = any(any(path.parent.glob(f"{depth}{first}*")) for depth in ("*/", "*/*/"))
    if not is_beside and not (data_folder() / "imagenet").is_dir():
        raise InputError(f"{path} lists {lines[0]!r}, which is not in class folders beside it. Move the list to them.")
    folders = _class_folders(path.parent) if is_beside else _installed("imagenet")
    chosen = _look_up(lines, folders, path)

    def load(split: str, preprocessing: Preprocessing | None) -> ImageSet:
        if split != "test":
            return folders.load(split, preprocessing)
        images = folders.images(folders.layout.test, chosen, preprocessing)
        return shuffled(images) if is_sorted_by_class(images) else images

    name = f"{name_of(path.parent) if is_beside else 'imagenet'}-{path.stem}"
    return replace(folders.dataset(path), name=name, load=load, fingerprints=None)


def _look_up(lines: Sequence[str], folders: ClassFolders, source: Path) -> list[str]:
    known: dict[str, set[str]] = defaultdict(set)
    for name in folders.test_names:
        for form in (f"{folders.layout.test.name}/{name}", name, name.rpartition("/")[2]):
            known[SUFFIX.sub("", form)].add(name)
    chosen: dict[str, str] = {}
    for line in lines:
        matches = known[SUFFIX.sub("", line.removeprefix("./"))]
        matches = {name for name in matches if name.endswith(PurePosixPath(line).suffix)} or matches
        if len(matches) != 1:
            raise InputError(
                f"{source} lists {line!r}, which names {len(matches)} images in {folders.layout.test}. "
                "Write each as CLASS/FILE."
            )
        if chosen.setdefault(min(matches), line) != line:
            raise InputError(f"{source} lists {min(matches)} more than once. Remove the repeat.")
    return list(chosen)
