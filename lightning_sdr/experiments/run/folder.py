"""A comparison's folder: a new one, or the one that the user asked to resume."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import occupying
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.records import COMPARISON, COMPARISON_FILE, Started
from lightning_sdr.recipes.errors import is_bad_input


def _new_folder(settings: Settings) -> Path:
    try:
        settings.output.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            try:
                (folder := settings.output / f"{settings.name}-{number}").mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise RefusalError(
            f"Cannot create {error.filename} ({error.strerror}); choose another output."
        ) from None
    return folder


def read_mark(folder: Path) -> Started:
    if not (folder / COMPARISON_FILE).is_file():
        problem = f"holds no {COMPARISON_FILE}" if folder.is_dir() else "is no folder"
        raise RefusalError(
            f"resume takes the folder that a comparison printed, such as comparisons/NAME-1, but "
            f"{folder} {problem}; leave resume out to train every run."
        )
    return COMPARISON.read(folder / COMPARISON_FILE)


@contextmanager
def comparison_folder(
    settings: Settings, arguments: list[str], interrupted: Callable[[Path], None]
) -> Iterator[Path]:
    """Yield the folder, and call `interrupted` if the block ends early and leaves work in it."""
    earlier = settings.resume and read_mark(settings.resume)
    folder = settings.resume or _new_folder(settings)
    with occupying(folder):
        COMPARISON.write(
            folder / COMPARISON_FILE, Started(arguments) if arguments or not earlier else earlier
        )
        try:
            yield folder
        except BaseException as error:
            if earlier and is_bad_input(error):
                COMPARISON.write(folder / COMPARISON_FILE, earlier)
            elif is_bad_input(error) and not any(map(_is_work, folder.rglob("*"))):
                shutil.rmtree(folder, ignore_errors=True)
            else:
                interrupted(folder)
            raise


def _is_work(path: Path) -> bool:
    return path.name == "run.json" or path.suffix == ".ckpt"


def set_aside(path: Path) -> None:
    """Give the file at `path` the next free number, so that no earlier result is lost."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in count(1))
    path.rename(next(name for name in names if not name.exists()))
