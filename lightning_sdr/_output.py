"""How every file and folder of this package is written: whole, or not at all."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lightning_sdr._errors import RefusalError

# Whether what lies at the path may be replaced. A function is asked only if something does.
Replace = bool | Callable[[Path], bool]

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class WriteError(OSError):
    """The system refused to write `filename`. What lay there before is unchanged."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}."


@contextmanager
def staging(path: Path, *, replace: Replace = False) -> Iterator[Path]:
    """Yield an unused path beside `path`, at which the caller makes a file or a folder.

    That takes the place of `path` once the block has ended and it is on the disk. Of two writers,
    the later replaces the earlier one's whole output, or is refused if it may not replace.
    """
    check_free(path, replace=replace)
    staged = _unused_sibling(path)
    with writing_to(path):
        try:
            with _naming(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                staged.touch(exist_ok=False)  # A folder that is closed to us shows at once.
                staged.unlink()
            yield staged
            with _naming(path):
                _sync(staged)
                _publish(staged, path, replace)
        finally:
            _remove(staged)


@contextmanager
def writing(path: Path, *, replace: Replace = False) -> Iterator[BinaryIO]:
    """`staging` for one file, as an open stream."""
    with staging(path, replace=replace) as staged, staged.open("xb") as stream:
        yield stream


def write_text(path: Path, text: str, *, replace: Replace = False) -> None:
    with writing(path, replace=replace) as stream:
        stream.write(text.encode())


def check_free(path: Path, *, replace: Replace = False) -> None:
    """Refuse `path` as `staging` would. Call it before long work whose result goes there."""
    if not os.path.lexists(path) or _is_empty_folder(path):
        return
    if not (replace(path) if callable(replace) else replace):
        raise _taken(path)


@contextmanager
def occupying(folder: Path) -> Iterator[None]:
    """Keep other processes out of `folder`. The system frees the lock of one that is killed."""
    from filelock import FileLock, Timeout  # Not needed for --help.

    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RefusalError(f"Another process is training in {folder}; wait or stop it.") from None
    except PermissionError as error:
        raise RefusalError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        for leftover in list(folder.rglob(".*.partial")):  # Of writers that were killed.
            _remove(leftover)
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove a file that is open.
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a full or read-only disk into a `WriteError`, also where a library has wrapped it."""
    try:
        yield
    except Exception as error:
        faults = list(filter(None, map(_system_fault, causes(error))))
        if named := [fault for fault in faults if isinstance(fault, WriteError)]:
            raise named[0] from None
        if fault := next((fault for fault in faults if fault.errno in _DISK_FAULTS), None):
            raise WriteError(fault.errno, fault.strerror, str(path)) from None
        raise


def _system_fault(error: BaseException) -> OSError | None:
    # safetensors is written in Rust, and gives the system's error number only in its text.
    if not isinstance(error, OSError) and (found := re.search(r"\(os error (\d+)\)", str(error))):
        return OSError(int(found[1]), os.strerror(int(found[1])))
    return error if isinstance(error, OSError) else None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then each exception that led to it."""
    seen = set()  # Raising a wrapped error again closes a circle.
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from None


def _taken(path: Path) -> RefusalError:
    return RefusalError(f"{path} exists already; remove it or choose another output.")


def _unused_sibling(path: Path) -> Path:
    # Shortened, since the name itself may be as long as the file system allows.
    return path.absolute().parent / f".{path.name[:40]}.{secrets.token_hex(6)}.partial"


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and not any(path.iterdir())


def _sync(staged: Path) -> None:
    for file in filter(Path.is_file, (staged, *staged.rglob("*"))):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


def _publish(staged: Path, path: Path, replace: Replace) -> None:
    check_free(path, replace=replace)
    if staged.is_dir():
        _publish_folder(staged, path, replace)
        return
    if replace is False:
        try:
            os.link(staged, path)  # Unlike a rename, this fails for the later of two writers.
            return
        except FileExistsError:
            raise _taken(path) from None
        except OSError:  # FAT and some network drives have no hard links.
            check_free(path)
    staged.replace(path)


def _publish_folder(staged: Path, path: Path, replace: Replace) -> None:
    # A folder cannot be renamed over another, so the old one steps aside first.
    old = _unused_sibling(path)
    with suppress(FileNotFoundError):
        if _is_empty_folder(path):
            path.rmdir()
        elif replace is not False:
            path.rename(old)
    try:
        staged.rename(path)
    except OSError:
        if os.path.lexists(path):  # Another writer's.
            _remove(old)
            raise _taken(path) from None
        if os.path.lexists(old):
            old.rename(path)
        raise
    _remove(old)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
