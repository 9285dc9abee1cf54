"""Errors in what a user asked for and faults of the disk, as opposed to bugs."""

import errno
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from traceback import walk_tb

from lightning_sdr._errors import RefusalError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class ConfigError(RefusalError):
    """A mistake in a config or a flag, told in one sentence."""


class UnsuitedOverlayError(ConfigError):
    """An overlay that would do nothing, or the wrong thing, to the recipe under it."""


class WriteError(OSError):
    """The disk refused a file that is named here."""


def suggestion(name: str, known: Collection[str], otherwise: str) -> str:
    """Return the end of a sentence that names the nearest of `known`."""
    nearest = get_close_matches(name, known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else otherwise


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then each exception that led to it."""
    seen = set()  # Raising a wrapped error again closes a circle.
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def disk_fault(error: BaseException) -> OSError | None:
    """Return the full or read-only disk behind `error`, which torch hides in a RuntimeError."""
    faults = [cause for cause in causes(error) if isinstance(cause, OSError)]
    named = [fault for fault in faults if isinstance(fault, WriteError)]
    return next((fault for fault in named + faults if fault.errno in _DISK_FAULTS), None)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Give a disk's refusal the path that a failed `write` lacks."""
    try:
        yield
    except Exception as error:
        fault = disk_fault(error)
        if fault is None or isinstance(fault, WriteError):
            raise
        raise WriteError(fault.errno, fault.strerror, fault.filename or str(path)) from None


def _packages(error: BaseException) -> list[str]:
    modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    return [str(module).partition(".")[0] for module in modules]


def raising_package(error: BaseException) -> str:
    """Return the top-level package whose `raise` statement this was."""
    return next(reversed(_packages(error)), "")


def is_bad_input(error: BaseException) -> bool:
    """Tell a refusal, ours or the Trainer's, from a bug, which deserves its traceback."""
    callers = [name for name in _packages(error) if name not in sys.stdlib_module_names]
    if isinstance(error, OSError):
        return callers[-1:] == ["lightning_sdr"]
    if raising_package(error) == "lightning_sdr":
        return isinstance(error, ValueError)
    if raising_package(error) != "lightning":
        return False
    # Only now, so that the quick commands need not import Lightning.
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    refusal = isinstance(error, ValueError | MisconfigurationException)
    refusal |= str(error).startswith("Early stopping conditioned on metric")
    no_users_code = set(callers) <= {"lightning_sdr", "lightning", "torch", "joblib"}
    return refusal and no_users_code
