"""Fingerprints of the code behind a run, which change only when its behaviour may have.

A user's code is followed as it is loaded, from the classes and factories that the run names to
the functions, classes and values that those refer to. Ours is followed by module.
"""

import ast
import dis
import hashlib
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path, PurePath
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

# Raise this when a change under `run/` or `recipes/` alters what a stored run learned or scored.
_REVISION = 2
_PACKAGE = "lightning_sdr"
_MUTATORS = {"append", "extend", "add", "pop", "clear", "insert"}
# Never the user's own, even where they were built from source.
_FRAMEWORKS = {"torch", "torchvision", "torchmetrics", "lightning", "pytorch_lightning", "numpy"}


@cache
def _is_installed(package: str, place: str) -> bool:
    """`place` is the package's first file, or its folder. An editable install does not count."""
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return True
    path = Path(place)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    # As `pip install --target` leaves it.
    top = path.parent if path.stem == "__init__" else path
    return any(top.parent.glob(f"{package}-*.dist-info"))


def _origin(module: str | None) -> str:
    """Return "ours", "installed" or "user's"."""
    package = (module or "__main__").partition(".")[0]
    if package == _PACKAGE:
        return "ours"
    if package == "__main__":
        return "user's"
    loaded = sys.modules.get(package)
    place = getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", [])), "")
    return "installed" if _is_installed(package, place) else "user's"


def _parsed(file: Path) -> tuple[str, set[str]]:
    """Return a digest of a file without its comments and docstrings, and what it imports."""
    tree, imported = ast.parse(file.read_bytes()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node, clean=False) is not None :]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imported


@cache
def _our_module(name: str) -> tuple[str, set[str]] | None:
    stem = Path(__file__).parents[3].joinpath(*name.split("."))
    files = [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
    return _parsed(files[0]) if files and name.startswith(f"{_PACKAGE}.") else None


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Nothing is in the cell yet.
            values[name] = cell.cell_contents
    return values


def _written_to(steps: list[dis.Instruction], values: Mapping[str, object]) -> set[str]:
    """Return the names that hold a function's counters and logs, which are no settings."""
    names = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        loads = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        if loads and isinstance(values.get(step.argval), list | dict | set):
            calls = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _MUTATORS
            # `log[key] = ...`, and `log[key] += ...`
            assigns = third.opname == "STORE_SUBSCR" or (third.opname, third.arg) == ("COPY", 2)
            if calls or assigns:
                names.add(step.argval)
    return names


class _Walk:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.our_modules: set[str] = set()
        # The objects are held, so that no id is used again.
        self._seen: dict[int, tuple[int, object]] = {}
        self._waiting: deque[type | FunctionType] = deque()

    def finish(self) -> None:
        """Add the user's definitions in turn, as a large project is too deep for recursion."""
        while self._waiting:
            definition = self._waiting.popleft()
            if isinstance(definition, type):
                self._add_class(definition)
            else:
                self._add_function(definition)

    def _say(self, *parts: object) -> None:
        self.hash.update(repr(parts).encode(errors="backslashreplace"))

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, str | bytes | int | float | complex | PurePath):
            self._say(value)
        elif type(value) is tuple:
            self._add_all(value)
        elif type(value) in (set, frozenset):
            self._say(sorted(map(fingerprint, value)))
        elif id(value) in self._seen:
            self._say("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_new(value)

    def _add_all(self, values: Any) -> None:
        self._say("[")
        for value in values:
            self.add(value)
        self._say("]")

    def _add_new(self, value: Any) -> None:
        if type(value) in (list, dict):
            self._add_all(value.items() if isinstance(value, dict) else value)
        elif isinstance(value, type | FunctionType):
            self._add_definition(value)
        elif isinstance(value, ModuleType):
            self._say(value.__name__)
        elif isinstance(value, property | cached_property | staticmethod | classmethod):
            self._add_all(getattr(value, name, None) for name in ("fget", "func", "__func__"))
        elif inspect.ismethod(value):
            self._add_all((value.__func__, value.__self__))
        else:
            self.add(type(value))
            self._add_contents(value)

    def _add_contents(self, value: Any) -> None:
        if isinstance(value, Trainer):
            return
        # What cannot be pickled, such as a lock or an open file, is known by its type alone.
        with suppress(Exception):
            if isinstance(value, torch.Tensor):
                self._say(value.dtype, value.shape, value.requires_grad)
                value = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
                self.hash.update(value.numpy().data)
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                self._say(value.dtype, value.shape)
                self.hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            elif isinstance(parts := value.__reduce_ex__(4), str):
                self._add_all((parts, getattr(value, "__wrapped__", None)))
            else:
                self._add_all((*parts[:3], *(list(items or ()) for items in parts[3:5])))

    def _add_definition(self, definition: type | FunctionType) -> None:
        self.add(vars(definition).get("__wrapped__"))
        origin = _origin(definition.__module__)
        if origin != "user's":
            self._say(definition.__module__, definition.__qualname__)
            if origin == "ours":
                self.our_modules.add(definition.__module__)
            if "<locals>" in definition.__qualname__ and isinstance(definition, FunctionType):
                self._add_all(_closure(definition).values())
        else:
            self._say("below")
            self._waiting.append(definition)

    def _add_class(self, kind: type) -> None:
        self._add_all(kind.__bases__)
        self._add_all(
            (name, member)
            for name, member in vars(kind).items()
            if inspect.isroutine(member) or not name.startswith(("__", "_abc_"))
        )

    def _add_function(self, function: FunctionType) -> None:
        codes = list(_code_objects(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        steps = [step for step in steps if step.opname not in ("NOP", "EXTENDED_ARG")]
        for step in steps:
            self._say(step.opname)
            self.add(None if isinstance(step.argval, CodeType) else step.argval)
            if step.opname == "IMPORT_NAME":
                self._add_late_import(step.argval)
        self._add_all((function.__defaults__, function.__kwdefaults__))
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        values = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        values |= _closure(function)
        attributes = sorted({name for code in codes for name in code.co_names})
        for name in sorted(values.keys() - _written_to(steps, values)):
            self._add_through(values[name], attributes, set())

    def _add_through(self, value: Any, attributes: list[str], entered: set[str]) -> None:
        """Of a module, add only the `attributes` that a function spells out."""
        self.add(value)
        if isinstance(value, ModuleType) and _origin(value.__name__) != "installed":
            if value.__name__ in entered:
                return
            for name in attributes:
                if not name.startswith("__") and hasattr(value, name):
                    self._add_through(getattr(value, name), attributes, entered | {value.__name__})

    def _add_late_import(self, module: str) -> None:
        # By its file, since it may or may not be loaded yet.
        with suppress(ImportError, ValueError, OSError, SyntaxError):
            spec = find_spec(package := module.partition(".")[0])
            if spec and _is_installed(package, spec.origin or ""):
                return
            if (spec := find_spec(module)) and (spec.origin or "").endswith(".py"):
                self._say(_parsed(Path(str(spec.origin)))[0])


def fingerprint(value: object) -> str:
    walk = _Walk()
    walk.add((_REVISION, value))
    walk.finish()
    modules: dict[str, str] = {}
    waiting = list(walk.our_modules)
    while waiting:
        if (name := waiting.pop()) not in modules and (module := _our_module(name)):
            modules[name] = module[0]
            waiting += module[1]
    walk.add(tuple(sorted(modules.items())))
    return walk.hash.hexdigest()[:16]


def named_code(config: Any) -> dict[str, Any]:
    """Return the classes and functions that a resolved config names, which loaded them."""
    if isinstance(config, Mapping):
        if isinstance(path := config.get("class_path"), str):
            return {path: resolve_name(path)} | named_code(config.get("init_args"))
        config = list(config.values())
    if isinstance(config, list):
        return {path: code for item in config for path, code in named_code(item).items()}
    module, _, name = config.rpartition(".") if isinstance(config, str) else ("", "", "")
    code = getattr(sys.modules.get(module), name, None)
    return {config: code} if isinstance(code, type | FunctionType) else {}
