"""One-sentence errors that name the argument, what is allowed and what came."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from lightning_sdr._errors import RefusalError


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, open_low: bool = False
) -> float:
    """Return `value` as a plain float, if it is finite and lies between `low` and `high`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and low <= number <= high and not (open_low and number == low):
            return number
    if high == math.inf:
        allowed = f"a finite number {'above' if open_low else 'of at least'} {low:g}"
    else:
        allowed = f"a number in {'(' if open_low else '['}{low:g}, {high:g}]"
    raise RefusalError(f"{name} must be {allowed}, got {value!r}.")


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Return `value` as a plain int, if it is a whole number between `low` and `high`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    raise RefusalError(f"{name} must be an integer {allowed}, got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        allowed = ", ".join(map(repr, choices))
        raise RefusalError(f"{name} must be one of {allowed}, got {value!r}.")


def check_version(what: str, version: object, newest: int) -> int:
    """Return the format version of `what`, a stored thing, if this release reads it."""
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise RefusalError(f"{what} has no valid format version (1 to {newest}), got {version!r}.")
    if version > newest:
        raise RefusalError(
            f"{what} has format version {version}, newer than the {newest} that this release "
            "reads; upgrade lightning-sdr."
        )
    return version


def check_not_reassigned(owner: object, name: str, fixed: Collection[str]) -> None:
    """For `__setattr__`: the constructor has derived other things from the `fixed` arguments."""
    if name in fixed and name in vars(owner):
        kind = type(owner).__name__
        raise AttributeError(f"{kind}.{name} cannot be changed; make a new {kind}({name}=...).")
