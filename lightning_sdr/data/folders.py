"""Finds the images and classes in `root/train/<class>/`, `root/val/` and `root/test/`."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import torch

from lightning_sdr.data.images import Examples

# Pillow may lack a reader for the last three; an error is better than leaving them out unseen.
_EXTENSIONS = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
_LITTER = ("__MACOSX", "__pycache__", "@eaDir")

Listing = dict[str, Examples[tuple[str, ...]]]


def _name(entry: os.DirEntry[str]) -> str:
    # macOS and Linux spell an accented letter with different code points.
    return unicodedata.normalize("NFC", entry.name)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in _LITTER]
    return sorted(shown, key=_name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(_EXTENSIONS) and not entry.is_dir()


def _images_below(folder: str) -> Iterator[str]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images_below(entry.path)
        elif _is_image(entry):
            yield entry.path


def _split_folders(root: Path) -> dict[str, Path]:
    """Map splits to folders. A lone `val/` is the test set, as it is for ImageNet."""
    if not root.is_dir():
        raise FileNotFoundError(f"root {root} is not a folder.")
    found = {name: root / name for name in ("train", "val", "test") if (root / name).is_dir()}
    if "train" not in found or len(found) == 1:
        present = ", ".join(entry.name for entry in _entries(root)[:5]) or "nothing"
        raise FileNotFoundError(
            f"root {root} must hold train/<class>/ and test/<class>/ or val/<class>/, "
            f"but holds {present}."
        )
    if "test" not in found:
        found["test"] = found.pop("val")
    return found


def find_classes(root: Path) -> list[str]:
    """Return the training set's class names; a label is a place in this list."""
    train = _split_folders(root)["train"]
    classes = sorted({_name(entry) for entry in _entries(train) if entry.is_dir()})
    if len(classes) < 2:
        raise ValueError(
            f"{train} must hold a folder for each of two or more classes, found {len(classes)}."
        )
    return classes


def _list_split(folder: Path, classes: list[str], *, whole: bool) -> Examples[tuple[str, ...]]:
    paths: list[str] = []
    labels: list[int] = []
    for entry in _entries(folder):
        if _is_image(entry):
            raise ValueError(f"{entry.path} has no class; move it into {folder / '<class>'}.")
        if not entry.is_dir():
            continue
        images = list(_images_below(entry.path))
        if not images:
            if whole:
                raise ValueError(f"{entry.path} holds no images ({', '.join(_EXTENSIONS)}).")
            continue
        if _name(entry) not in classes:
            raise ValueError(f"{entry.path} is a class that train/ has no folder for.")
        paths += images
        labels += [classes.index(_name(entry))] * len(images)
    if not paths:
        raise ValueError(f"{folder} holds no images in class folders.")
    return Examples(tuple(paths), torch.tensor(labels))


def list_images(root: Path, classes: list[str]) -> Listing:
    return {
        split: _list_split(folder, classes, whole=split == "train")
        for split, folder in _split_folders(root).items()
    }
