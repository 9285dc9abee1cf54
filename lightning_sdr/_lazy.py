"""Packages whose names are imported on first use, so that `--help` need not wait for torch."""

import dis
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import CodeType


def _homes(code: CodeType) -> dict[str, str]:
    """Map each name that `code` imports from a module of ours to that module."""
    homes, module = {}, ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            module = step.argval
        elif step.opname == "IMPORT_FROM" and module not in ("typing", __name__):
            homes[step.argval] = module
    return homes


def lazy_exports(
    package_name: str,
) -> tuple[list[str], Callable[[str], object], Callable[[], list[str]]]:
    """Return `__all__`, `__getattr__` and `__dir__` for the caller's `from x import y` lines."""
    package = sys.modules[package_name]
    # The bytecode, since a frozen application has no source files.
    homes = _homes(sys._getframe(1).f_code)

    def load(name: str) -> object:
        if name in homes:
            setattr(package, name, getattr(import_module(homes[name]), name))
            return getattr(package, name)
        if name.isidentifier() and name[0] != "_" and find_spec(f"{package_name}.{name}"):
            return import_module(f"{package_name}.{name}")
        raise AttributeError(f"module {package_name!r} has no attribute {name!r}")

    return sorted(homes), load, lambda: sorted({*vars(package), *homes})
