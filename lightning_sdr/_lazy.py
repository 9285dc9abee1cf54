"""Packages whose names are imported on first use, so that `--help` need not wait for torch."""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec


def lazy_exports(
    package_name: str,
) -> tuple[list[str], Callable[[str], object], Callable[[], list[str]]]:
    """Return `__all__`, `__getattr__` and `__dir__` for the `from x import y as y` lines."""
    package = sys.modules[package_name]
    homes = {
        alias.name: str(statement.module)
        for statement in ast.walk(ast.parse(inspect.getsource(package)))
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
        if alias.asname == alias.name
    }

    def load(name: str) -> object:
        if name in homes:
            setattr(package, name, getattr(import_module(homes[name]), name))
            return getattr(package, name)
        if name.isidentifier() and name[0] != "_" and find_spec(f"{package_name}.{name}"):
            return import_module(f"{package_name}.{name}")
        raise AttributeError(f"module {package_name!r} has no attribute {name!r}")

    return sorted(homes), load, lambda: sorted({*vars(package), *homes})
