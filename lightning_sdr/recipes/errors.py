"""Errors in what a user asked for, as opposed to bugs."""

from collections.abc import Collection
from difflib import get_close_matches

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a


def suggestion(name: str, known: Collection[str], otherwise: str) -> str:
    """Return the end of a sentence that names the nearest of `known`."""
    nearest = get_close_matches(name, known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else otherwise


def is_bad_input(error: BaseException) -> bool:
    """Tell a refusal, ours or the Trainer's, from a bug, which deserves its traceback."""
    return isinstance(error, RefusalError) or is_a(error, "MisconfigurationException")
