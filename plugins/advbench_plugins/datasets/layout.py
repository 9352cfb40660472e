"""Find the splits, classes and images in a folder."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from advbench import MAX_CLASSES, InputError

# HEIC and the like are listed so that they are refused by name, not left out unseen.
SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[pgb]m|avif|hei[cf]|jp2|jxl)$", re.IGNORECASE)
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
SPLIT_WORDS = {"train": "train|training", "test": "test|testing", "val": "val|valid|validation"}
CLASS_LIST = "classes.txt"
WORDNET_ID = r"n\d{8}"


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in SYSTEM_FOLDERS]
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be read ({error.strerror}).") from None


def images_in(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Image files at any depth, as relative names. Links are followed, but not in circles."""
    if (real := folder.resolve()) not in above:
        for entry in _visible(folder):
            if entry.is_dir():
                yield from images_in(Path(entry.path), f"{prefix}{entry.name}/", (*above, real))
            elif SUFFIX.search(entry.name):
                yield prefix + entry.name


def _has_images(folder: Path) -> bool:
    return folder.is_dir() and any(images_in(folder))


def _subfolders(folder: Path) -> list[Path]:
    return sorted((Path(entry.path) for entry in _visible(folder) if entry.is_dir()), key=lambda path: path.name)


def class_folders(folder: Path) -> list[str]:
    """Subfolders with images, and empty ones, which keep a class's place. Those with only other files are strays."""
    return [path.name for path in _subfolders(folder) if _has_images(path) or not _visible(path)]


def _is_labelled(folder: Path) -> bool:
    return any(map(_has_images, _subfolders(folder)))


def split_named(name: str) -> str | None:
    """The split that a name such as "Training", "seg_test" or "val2017" stands for."""
    words = re.split("[^a-z]+", name.lower())
    return next((split for split, forms in SPLIT_WORDS.items() if set(words) & set(forms.split("|"))), None)


def _split_folders(root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for split, forms in SPLIT_WORDS.items():
        named = [path for path in _subfolders(root) if split_named(path.name) == split and _is_labelled(path)]
        named = [path for path in named if re.fullmatch(forms, path.name.lower())] or named
        if len(named) > 1:
            raise InputError(f"Both {named[0]} and {named[1]} could be the {split} split. Name one of them {split}.")
        found |= {split: named[0]} if named else {}
    return found


@dataclass(frozen=True)
class Layout:
    """`train` and `test` hold class folders. `root` is where a list of classes may be."""

    root: Path
    train: Path | None
    test: Path
    folders: Sequence[str]


def find_layout(path: Path) -> Layout:
    splits = _split_folders(path)
    if not splits:
        return _undivided(path)
    train = splits.pop("train", None)
    known = set(class_folders(train)) if train else set()
    for test in splits.values():
        # Competitions put their unlabelled test images in a folder such as test/unknown.
        if not train or not known.isdisjoint(class_folders(test)):
            return Layout(path, train, test, sorted(known | set(class_folders(test))))
    assert train
    if others := [other.name for other in _subfolders(path) if other != train and _has_images(other)]:
        raise InputError(
            f"{path} has {train.name}, but its test images are not in class folders like those ({', '.join(others)}). "
            f"Sort them into test/CLASS/, or give {train} itself to hold out a part of it."
        )
    return Layout(path, None, train, sorted(known))


def _undivided(path: Path) -> Layout:
    folders = class_folders(path)
    if not _is_labelled(path) or all(map(split_named, folders)):
        raise InputError(f"{path} has no class folders. Put each image in a folder named after its class.")
    if len(folders) == 1 and _is_labelled(path / folders[0]):
        # Unpacking an archive often adds a level.
        return find_layout(path / folders[0])
    if not split_named(path.name):
        return Layout(path, None, path, folders)
    # One split, given alone, may lack classes that its training split has.
    train = next((other for other in _subfolders(path.parent) if other.name.lower() in ("train", "training")), path)
    known = class_folders(train)
    return Layout(path.parent, None, path, known if set(folders) <= set(known) else folders)


def read_lines(path: Path) -> list[str]:
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Save it as UTF-8 text.") from None
    if repeated := [line for line, count in Counter(lines).items() if count > 1]:
        raise InputError(f"{path} lists {repeated[0]!r} more than once. Remove the repeat.")
    if not lines:
        raise InputError(f"{path} is empty. List one name a line.")
    return lines


@dataclass(frozen=True)
class Classes:
    """`names[label]` is a class's name, and `labels` maps the folders that are used."""

    names: Sequence[str]
    labels: dict[str, int]
    alphabetical: bool = False

    @classmethod
    def listed(cls, names: Sequence[str], *, alphabetical: bool = False) -> "Classes":
        return cls(names, {name: label for label, name in enumerate(names)}, alphabetical)


def class_list(layout: Layout) -> Path | None:
    return next((path for folder in (layout.test, layout.root) if (path := folder / CLASS_LIST).is_file()), None)


def find_classes(layout: Layout) -> Classes:
    splits = [split for split in (layout.test, layout.train) if split]
    folders = [name for name in layout.folders if any(_has_images(split / name) for split in splits)]
    if path := class_list(layout):
        names = read_lines(path)
        if unlisted := set(folders) - set(names):
            raise InputError(f"{path} does not list the folder {min(unlisted)!r}. Give each folder's name a line.")
        return Classes.listed(names)
    if all(re.fullmatch(WORDNET_ID, name) for name in folders):
        from timm.data import ImageNetInfo

        if set(folders) <= set(names := ImageNetInfo().label_names()):
            return Classes.listed(names)
    if all(name.isdecimal() for name in folders):
        labels = {name: int(name) for name in folders}
        if max(labels.values()) >= MAX_CLASSES:
            raise InputError(f"{layout.test} has labels past the limit of {MAX_CLASSES:,}. List them in {CLASS_LIST}.")
        return Classes([str(label) for label in range(max(labels.values()) + 1)], labels)
    return Classes.listed(layout.folders, alphabetical=True)
