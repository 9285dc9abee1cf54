"""Arguments that are declared once get described once."""

import inspect
import re
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)
# One entry of an `Args:` section, with its name and any further lines.
_ENTRY = re.compile(r"^ {4}(\w+): .*(?:\n {8}.*)*", re.MULTILINE)


def inherit_arguments(cls: _Class) -> _Class:
    """Add the bases' `Args:` to a dataclass's docstring, for `help` and the command's `--help`."""
    parts = [inspect.cleandoc(base.__doc__ or "").partition("\nArgs:") for base in cls.__mro__]
    entries = {it[1]: it[0] for _, _, text in reversed(parts) for it in _ENTRY.finditer(text)}
    own = [entries[name] for name in inspect.signature(cls).parameters if name in entries]
    cls.__doc__ = "\n".join([parts[0][0].rstrip(), "", "Args:", *own])
    return cls
