"""Finds the image files below a folder, in one order on every system."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_sdr._errors import RefusalError

# Pillow may lack a reader for the last three; an error is better than leaving them out unseen.
EXTENSIONS = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN")

Entry = os.DirEntry[str]


class MissingFileError(RefusalError, FileNotFoundError):
    """A refusal that a config can wait out, since its files may be on another machine."""


@contextmanager
def reading() -> Iterator[None]:
    """Refuse a file or folder that the system will not let us read."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise RefusalError(f"Cannot read {error.filename}: {error.strerror}.") from None


def name_of(entry: Entry) -> str:
    # macOS and Linux spell an accented letter with different code points.
    return unicodedata.normalize("NFC", entry.name)


def broken_link(entry: Entry) -> str | None:
    """Return a sentence's start that names `entry`, if it is a link to nothing."""
    if entry.is_symlink() and not Path(entry).exists():
        return f"{entry.path} is a broken link to {Path(entry).readlink()}"
    return None


@reading()
def visible_entries(folder: str | Path) -> list[Entry]:
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in _LITTER]
    return sorted(shown, key=name_of)


@reading()
def entries_of(folder: str | Path) -> list[Entry]:
    """Refuse a broken link, as it may stand for any number of images."""
    entries = visible_entries(folder)
    if problem := next(filter(None, map(broken_link, entries)), None):
        raise MissingFileError(f"{problem}; mend or remove it.")
    return entries


def is_image(entry: Entry) -> bool:
    return entry.name.lower().endswith(EXTENSIONS) and not entry.is_dir()


def images_below(folder: str | Path, _above: tuple[Path, ...] = ()) -> Iterator[str]:
    real = Path(folder).resolve()
    if real in _above:
        raise RefusalError(f"{folder} is a link to a folder that holds it; remove the link.")
    for entry in entries_of(folder):
        if entry.is_dir():
            yield from images_below(entry.path, (*_above, real))
        elif is_image(entry):
            yield entry.path
