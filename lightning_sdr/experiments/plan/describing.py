"""A user's objects as plain data: to be read in a report, or to be told apart on a resume."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from lightning_sdr import NoiseRule, Rounding

_PLAIN = str | int | float | None
# What lies deeper, or later in a list, is data and no setting.
_DEEPEST, _LONGEST = 10, 100


def plain(value: Any) -> Any:
    """Return `value` with paths as text, tuples as lists and NumPy's numbers as Python's."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def objects_in(value: Any) -> Iterator[Any]:
    """Yield the parts of `value` that are no plain data."""
    if isinstance(value := plain(value), dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)
    elif not isinstance(value, _PLAIN):
        yield value


def _own_repr(value: object) -> str | None:
    """Return what the object's class says of it, in words that are the same in every process."""
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(as_python, value)))}}}" if value else "set()"
    has_repr = any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1])
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)) if has_repr else None


def as_call(kind: Any, arguments: Mapping[str, Any]) -> str:
    """Write a call without the arguments that are at their defaults."""
    usual = {name: as_python(p.default) for name, p in inspect.signature(kind).parameters.items()}
    texts = {name: as_python(value) for name, value in arguments.items()}
    listed = [f"{name}={text}" for name, text in texts.items() if text != usual.get(name)]
    return f"{kind.__name__}({', '.join(listed)})"


def as_python(value: Any) -> str:
    """Write an object, or a config's entry for one. Rules and dataclasses hold their arguments."""
    if isinstance(value, dict) and "class_path" in value:
        return as_call(resolve_name(value["class_path"]), value.get("init_args", {}))
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(value.__qualname__)
    if is_dataclass(value) or isinstance(value, NoiseRule):
        given = {
            name: getattr(value, name, ...) for name in inspect.signature(type(value)).parameters
        }
        if not any(one is ... or inspect.ismethod(one) for one in given.values()):
            if isinstance(value, Rounding) and value.deploy_bits == value.bits:
                del given["deploy_bits"]  # It follows from a single width.
            return as_call(type(value), given)
    return _own_repr(value) or f"{type(value).__name__}(...)"


def shown(value: Any) -> Any:
    """Return `value` as plain data, with each object as text."""
    if isinstance(value := plain(value), dict):
        return {key: shown(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(shown, value))
    return value if isinstance(value, _PLAIN) else as_python(value)


def visible(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Return the names, attributes and default arguments of `value`, without a look at its code.

    They may hold a password, so they go only into a digest.
    """
    if isinstance(value, _PLAIN):
        return value
    if id(value) in within or len(within) > _DEEPEST:
        return None
    return [visible(part, (*within, id(value))) for part in _parts(value)]


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, list | tuple):
        return [len(value), *value[:_LONGEST]]
    if isinstance(value, partial):
        return [value.func, *value.args, *_parts(value.keywords)]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isclass(value):
        return [value.__qualname__, value.__init__]
    if inspect.isfunction(value):
        value = inspect.unwrap(value)
        return [value.__qualname__, *(value.__defaults__ or ()), value.__kwdefaults__]
    if not (is_dataclass(value) or isinstance(value, NoiseRule)) and (text := _own_repr(value)):
        return [text]
    # A private attribute that holds an object is state, such as a file system or a cache.
    attributes = getattr(value, "__dict__", {}).items()
    kept = {name: one for name, one in attributes if name[0] != "_" or isinstance(one, _PLAIN)}
    return [type(value).__qualname__, *_parts(kept)]
