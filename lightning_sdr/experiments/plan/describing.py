"""A user's objects as plain data: to be read in a report, or to be told apart on a resume."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from lightning_sdr import NoiseRule, Rounding

_PLAIN = str | int | float | None
# What lies deeper or is longer is data or state, and no setting.
_DEEPEST, _LONGEST = 5, 100


def plain(value: Any) -> Any:
    """Return `value` with paths as text, tuples as lists and NumPy's numbers as Python's."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return (
        value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "dtype") else value
    )


def objects_in(value: Any) -> Iterator[Any]:
    """Yield the parts of `value` that are no plain data."""
    if isinstance(value := plain(value), dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)
    elif not isinstance(value, _PLAIN):
        yield value


def _repr(value: object) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def as_python(value: Any) -> str:
    """Write `value` as it is made. Rules and dataclasses hold their arguments by name."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(value.__qualname__)
    if is_dataclass(value) or isinstance(value, NoiseRule):
        usual = {name: p.default for name, p in inspect.signature(type(value)).parameters.items()}
        given = {name: getattr(value, name, None) for name in usual}
        if all(hasattr(value, name) and not inspect.ismethod(given[name]) for name in usual):
            if isinstance(value, Rounding) and value.deploy_bits == value.bits:
                del given["deploy_bits"]  # It follows from a single width.
            texts = {name: as_python(one) for name, one in given.items()}
            listed = [f"{name}={t}" for name, t in texts.items() if t != as_python(usual[name])]
            return f"{type(value).__name__}({', '.join(listed)})"
    has_repr = any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1])
    return _repr(value) if has_repr else f"{type(value).__name__}(...)"


def shown(value: Any) -> Any:
    """Return `value` as plain data, with each object as text."""
    if isinstance(value := plain(value), dict):
        return {key: shown(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(shown, value))
    return value if isinstance(value, _PLAIN) else as_python(value)


def visible(value: Any, depth: int = _DEEPEST) -> Any:
    """Return the names, attributes and default arguments of `value`, without a look at its code.

    They may hold a password, so they go only into a digest.
    """
    if isinstance(value, _PLAIN):
        return value
    if inspect.isclass(value):
        return value.__qualname__
    parts: Any
    if isinstance(value, Mapping):
        parts = [part for pair in value.items() for part in pair]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.isfunction(value):
        parts = [value.__qualname__, value.__defaults__, value.__kwdefaults__]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(_repr, value))
    elif isinstance(value, list | tuple):
        parts = value
    elif attributes := getattr(value, "__dict__", None):
        parts = [type(value), attributes]
    else:
        return _repr(value)
    return [visible(part, depth - 1) for part in parts[:_LONGEST]] if depth else None
