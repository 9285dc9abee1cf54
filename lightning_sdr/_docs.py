"""Arguments that are declared once get described once."""

import inspect
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def inherit_arguments(cls: _Class) -> _Class:
    """Add the bases' `Args:` to a dataclass's docstring, for `help` and the command's `--help`."""
    parts = [inspect.cleandoc(base.__doc__ or "").partition("\nArgs:") for base in cls.__mro__]
    arguments = dict.fromkeys(line for _, _, text in parts for line in text.splitlines() if line)
    cls.__doc__ = "\n".join([parts[0][0].rstrip(), "", "Args:", *arguments])
    return cls
