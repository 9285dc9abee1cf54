"""Finds the splits and classes in `root/train/<class>/`, `root/val/` and `root/test/`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from lightning_sdr._errors import RefusalError
from lightning_sdr.data.examples import Examples
from lightning_sdr.data.files import (
    EXTENSIONS,
    Entry,
    MissingFileError,
    broken_link,
    entries_of,
    images_below,
    is_image,
    name_of,
    reading,
    visible_entries,
)
from lightning_sdr.data.notices import notify

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}

Listing = dict[str, Examples[tuple[str, ...]]]


@dataclass(frozen=True)
class Layout:
    """A label is a place in `classes`. `test_note` is set if there is no real test set."""

    root: Path
    folders: dict[str, Path]
    classes: list[str]
    test_note: str | None


@reading()
def find_layout(root: Path) -> Layout:
    if not root.is_dir():
        raise MissingFileError(f"root {root} is not a folder.")
    entries = visible_entries(root)
    found = {split: path for split in _SPLIT_NAMES if (path := _split_folder(split, entries))}
    if "train" not in found or len(found) == 1:
        present = ", ".join(entry.name for entry in entries[:5]) or "nothing"
        raise MissingFileError(
            f"root {root} must hold train/<class>/ and test/<class>/ or val/<class>/, "
            f"but holds {present}."
        )
    classes = sorted({name_of(entry) for entry in entries_of(found["train"]) if entry.is_dir()})
    if len(classes) < 2:
        raise RefusalError(
            f"{found['train']} must hold a folder for each of two or more classes, "
            f"found {len(classes)}."
        )
    if "test" in found and not _is_unlabelled(found["test"], classes):
        return Layout(root, found, classes, None)
    flat = found.pop("test", None)
    cause = f"{flat} has no class folders" if flat else "There is no test folder"
    if "val" not in found:
        return Layout(root, found, classes, f"{cause}, so there is no test score.")
    found["test"] = found.pop("val")
    note = f"{cause}, so test scores are of {found['test']}; validation uses part of train."
    return Layout(root, found, classes, note)


def _split_folder(split: str, entries: list[Entry]) -> Path | None:
    named = [entry for entry in entries if entry.name.strip().lower() in _SPLIT_NAMES[split]]
    if problem := next(filter(None, map(broken_link, named)), None):
        raise MissingFileError(f"{problem}; mend or remove it.")
    folders = [entry for entry in named if entry.is_dir()]
    folders = [entry for entry in folders if entry.name == split] or folders
    if len(folders) > 1:
        raise RefusalError(
            f"{folders[0].path} and {folders[1].path} could both be the {split} split; "
            f"name the right one {split}."
        )
    return Path(folders[0]) if folders else None


def _is_unlabelled(folder: Path, classes: list[str]) -> bool:
    """Tell a competition's test images, loose or in one folder such as `images/`."""
    entries = entries_of(folder)
    inner = [name_of(entry).casefold() for entry in entries if entry.is_dir()]
    if not inner:
        return any(map(is_image, entries))
    holders = {"images", "unknown", "unlabeled", "unlabelled", *_SPLIT_NAMES["test"]}
    return len(inner) == 1 and inner[0] in holders - set(map(str.casefold, classes))


def _holds_images(folder: str) -> bool:
    with suppress(OSError, ValueError):
        return any(images_below(folder))
    return True  # It cannot be read, which is as well worth a word.


def _report_unused(layout: Layout) -> None:
    if layout.test_note:
        notify(layout.test_note)
    for entry in visible_entries(layout.root):
        if problem := broken_link(entry):
            notify(f"{problem}, and is not used.")
        elif entry.is_dir() and Path(entry) not in layout.folders.values():
            explained = f"{entry.path} has" in (layout.test_note or "")
            if not explained and _holds_images(entry.path):
                used = ", ".join(folder.name for folder in layout.folders.values())
                notify(f"{entry.path} is not used; the splits are {used}.")


def _list_split(folder: Path, classes: list[str], *, whole: bool) -> Examples[tuple[str, ...]]:
    paths: list[str] = []
    labels: list[int] = []
    for entry in entries_of(folder):
        if is_image(entry):
            raise RefusalError(f"{entry.path} has no class; move it into {folder / '<class>'}.")
        if not entry.is_dir():
            continue
        images = list(images_below(entry.path))
        if not images:
            if whole:
                raise RefusalError(f"{entry.path} holds no images ({', '.join(EXTENSIONS)}).")
            continue
        if name_of(entry) not in classes:
            raise RefusalError(f"{entry.path} is a class that train/ has no folder for.")
        paths += images
        labels += [classes.index(name_of(entry))] * len(images)
    if not paths:
        raise RefusalError(f"{folder} holds no images in class folders.")
    return Examples(tuple(paths), torch.tensor(labels))


@reading()
def list_images(layout: Layout) -> Listing:
    listing = {
        split: _list_split(folder, layout.classes, whole=split == "train")
        for split, folder in layout.folders.items()
    }
    _report_unused(layout)
    return listing
