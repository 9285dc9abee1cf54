"""Errors in what a user asked for, as opposed to bugs."""

import sys
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from traceback import walk_tb

from lightning.fabric.utilities.exceptions import MisconfigurationException


class ConfigError(ValueError):
    """A mistake in a config or a flag, told in one sentence."""


class UnsuitedOverlayError(ConfigError):
    """An overlay that would do nothing, or the wrong thing, to the recipe under it."""


def suggestion(name: str, known: Collection[str], otherwise: str) -> str:
    """Return the end of a sentence that names the nearest of `known`."""
    nearest = get_close_matches(name, known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else otherwise


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then each exception that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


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
    refusal = isinstance(error, ValueError | MisconfigurationException)
    refusal |= str(error).startswith("Early stopping conditioned on metric")
    no_users_code = set(callers) <= {"lightning_sdr", "lightning", "torch", "joblib"}
    return refusal and no_users_code and raising_package(error) == "lightning"
