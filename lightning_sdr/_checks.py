"""One-sentence errors that name the argument, what is allowed and what came."""

import math
from collections.abc import Collection
from numbers import Integral, Real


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
    raise ValueError(f"{name} must be {allowed}, got {value!r}.")


def check_integer(name: str, value: object, low: int) -> int:
    """Return `value` as a plain int, if it is a whole number of at least `low`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= low:
        return int(value)
    raise ValueError(f"{name} must be an integer of at least {low}, got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        allowed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {allowed}, got {value!r}.")
