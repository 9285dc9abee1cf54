"""Errors in what a user asked for, as opposed to bugs."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from traceback import walk_tb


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


def raising_package(error: BaseException) -> str:
    """Return the top-level package whose `raise` statement this was."""
    modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    return str(modules[-1]).partition(".")[0] if modules else ""


def is_bad_input(error: BaseException) -> bool:
    """Tell our own checks' refusals from bugs, which deserve their traceback."""
    return isinstance(error, ValueError | OSError) and raising_package(error) == "lightning_sdr"
