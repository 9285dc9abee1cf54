"""How a run knows the user's code and objects: by their pickles, and by their files' text.

The pickle holds what is loaded, as another process would be sent it. Text alone would miss a file
that was edited after its import, a value set from outside, and a notebook's cells. The text covers
what is not loaded yet. Installed libraries count by their names and versions.
"""

# Unlike pathlib, os.path takes any text without raising.
# ruff: noqa: PTH111, PTH112, PTH202

import hashlib
import inspect
import os
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import reduce
from importlib.util import find_spec
from os.path import exists, expanduser, getsize, isdir, normpath
from pathlib import Path, PurePath
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from lightning_sdr.experiments.run_spec import Objects, RunSpec, digest
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes.stacking import is_ours

# Never the user's own, even where they were built from source.
_LIBRARIES = {"lightning_sdr", "torch", "lightning", "pytorch_lightning", *sys.stdlib_module_names}
_IMPORTED = re.compile(r"^\s*(?:from\s+(\w+)\S*\s+import|import\s+(.+))", re.MULTILINE)
_QUOTED = re.compile(r"""(?=["']([^"'{\n]+)["'{])""")
# Lists that were empty until runs filled them, by id. They are logs, and no settings.
_logs: dict[int, list[Any]] = {}
_empty_lists: list[list[Any]] = []


@contextmanager
def noting_logs() -> Iterator[None]:
    """Take a list for a log if it is identified while empty, and is filled within the block."""
    _empty_lists.clear()
    try:
        yield
    finally:
        _logs.update({id(log): log for log in _empty_lists if log})


def _own_places(package: str) -> list[Path] | None:
    """Return the file or folders of the user's package, or None for one that is installed."""
    if package in _LIBRARIES:
        return None
    if package == "__main__":
        return []  # Its text also holds the call of compare, where seeds and arms get added.
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            places = list(map(Path, spec.submodule_search_locations or [spec.origin or ""]))
            folder = places[0].parent
            # The second is how `pip install --target` leaves a package.
            installed = folder.name.endswith("-packages") or any(folder.glob(f"{package}-*-info"))
            return None if installed else places
    return []


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Hashes a pickle that is never loaded, without what differs from one process to the next."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self.hash.update))
        self.words: set[str] = set()  # Some may be paths, or environment variables.
        self._places: dict[str, list[Path] | None] = {}
        self._texts: dict[str, list[str]] = {}
        self._numbers: dict[int, int] = {}
        self._definitions: list[Any] = []
        self._current: object = None

    def persistent_id(self, value: Any) -> object:
        if type(value) is str or isinstance(value, PurePath):
            self.words.add(str(value))
            return repr(value).encode()
        if type(value) is list and (not value or id(value) in _logs):
            _empty_lists.append(value)
            return b"[]"
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
            data = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
            self.hash.update(data.numpy().data)
            return repr((value.dtype, value.shape, value.requires_grad)).encode()
        if type(value).__module__ == "_thread":
            return b"a lock"
        if value is self._current:
            return None
        if type(value) is CodeType:
            # Apart, since its variables' names are no paths. Where it stands does not matter.
            inner = _Pickler()
            inner._current = value.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
            inner.dump(inner._current)
            return inner.hash.digest()
        is_definition = isinstance(value, type | FunctionType | ModuleType)
        return self._number(value) if is_definition else None

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ == "_lru_cache_wrapper":  # It would give its name alone.
            return str, (value.__wrapped__,)
        return super().reducer_override(value)

    def _number(self, definition: Any) -> bytes | None:
        """Queue a definition of the user's, since a large project is too deep for recursion."""
        module = definition.__name__ if inspect.ismodule(definition) else definition.__module__
        if not self._is_own((module or "__main__").partition(".")[0]):
            return None
        if id(definition) not in self._numbers:
            self._numbers[id(definition)] = len(self._definitions)
            self._definitions.append(definition)
        return b"definition %d" % self._numbers[id(definition)]

    def _is_own(self, package: str) -> bool:
        if package not in self._places:
            self._places[package] = _own_places(package)
            if self._places[package] is None and package != "lightning_sdr":
                version = getattr(sys.modules.get(package), "__version__", "")
                self.hash.update(str(version).encode())
        return self._places[package] is not None

    def _add_files(self, package: str) -> None:
        if package not in self._texts:
            places = _own_places(package) or []
            files = sorted({file for place in places for file in [place, *place.rglob("*.py")]})
            texts = [file.read_text("latin-1") for file in files if file.is_file()]
            self._texts[package] = texts
            self._add_imports("\n".join(texts))

    def _add_imports(self, text: str) -> None:
        for after_from, after_import in _IMPORTED.findall(text):
            for package in re.findall(r"(?:^|,)\s*(\w+)", after_from or after_import):
                self._add_files(package)

    def _add_function(self, function: FunctionType) -> None:
        with suppress(OSError, SyntaxError):  # What was typed at a prompt has no source.
            self._add_imports(source := inspect.getsource(function))
            quoted, folder = _QUOTED.findall(source), Path(inspect.getfile(function)).parent
            self.words.update(quoted, (str(folder / word) for word in quoted))
        module = sys.modules.get(function.__module__)
        with ExitStack() as stack:
            if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            self._current = function
            self.dump(function)

    def add(self, value: object) -> str:
        self.dump(value)
        for definition in self._definitions:  # It grows meanwhile.
            if isinstance(definition, FunctionType):
                self._add_function(definition)
            else:
                self.dump((getattr(definition, "__bases__", ()), *_members(definition)))
        for package in [name for name, places in self._places.items() if places]:
            self._add_files(package)
        # Slurm's own differ for each job, and one job must be able to continue another's run.
        variables = {name for name in self.words & set(os.environ) if not name.startswith("SLURM_")}
        texts = sorted(filter(None, self._texts.values()))
        return digest(
            [self.hash.hexdigest(), texts, {name: os.environ[name] for name in variables}]
        )


def _members(owner: type | ModuleType) -> Iterator[tuple[bytes, Any]]:
    for name, member in vars(owner).items():
        if inspect.isroutine(member) or not name.startswith(("__", "_abc_")):
            yield name.encode(), member


def _strings(config: Any) -> Iterator[str]:
    if isinstance(config, str):
        yield config
    elif isinstance(config, Mapping | list):
        for item in config.values() if isinstance(config, Mapping) else config:
            yield from _strings(item)


def _named_code(config: Json) -> dict[str, Any]:
    """Return the classes and functions that a resolved config names, which loaded them."""
    found = {}
    for path in _strings(config):
        parts = path.split(".")
        for cut in range(1, len(parts)):  # The rest may be a class inside a class.
            with suppress(KeyError, AttributeError):
                found[path] = reduce(getattr, parts[cut:], sys.modules[".".join(parts[:cut])])
    return {path: code for path, code in found.items() if isinstance(code, type | FunctionType)}


def _named_paths(config: Json, words: set[str]) -> list[str]:
    for section in filter(None, (config["model"], config["data"])):
        # Ours list the folders that they read, and their `root` may hold other data sets.
        ours = is_ours(section["class_path"])
        words = words | {
            word for word in _strings(section) if not (ours and isdir(expanduser(word)))
        }
    found = set(filter(exists, (normpath(expanduser(word)) for word in words)))
    paths = [path for path in found if isdir(path) or getsize(path)]  # An empty file is a signal.
    # Whatever holds the working directory holds logs and scripts too.
    return sorted(path for path in paths if not Path.cwd().is_relative_to(Path(path).resolve()))


class Identifier:
    """Identifies each object once: it may hold a whole data set, and calling it may change it."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._known: dict[int, tuple[str, set[str], object]] = {}

    def identify(self, value: object) -> tuple[str, set[str]]:
        """Return a digest, and the strings within. What cannot be pickled equals nothing."""
        if id(value) not in self._known:
            pickler = _Pickler()
            try:
                code = pickler.add(value)
            except Exception as error:  # An object's own `__reduce__` can raise anything.
                code = secrets.token_hex(8)
                self.problems.append(str(error))
            self._known[id(value)] = code, pickler.words, value
        return self._known[id(value)][:2]

    def run(self, config: Json, objects: Objects) -> RunSpec:
        named = _named_code(config)
        in_main = [path.split(".")[1] for path in named if path.startswith("__main__.")]
        objects = replace(objects, definitions={n: resolve_name(f"__main__.{n}") for n in in_main})
        parts = [
            objects.model,
            objects.data,
            *objects.callbacks,
            objects.trainer,
            objects.arguments,
        ]
        codes, words = zip(*map(self.identify, [*named.values(), *parts]), strict=True)
        return RunSpec(config, objects, digest(codes), _named_paths(config, set().union(*words)))
