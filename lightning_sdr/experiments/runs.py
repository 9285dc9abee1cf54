"""One training run: what identifies it, and where its files are kept."""

import ast
import hashlib
import inspect
import json
import marshal
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from lightning.pytorch.loggers.logger import DummyLogger

from lightning_sdr.experiments.files import Json, read_json, write_json

_FORMAT, _VERSION = "lightning-sdr run", 1
_LIGHTNING_DEFAULT_EPOCHS = 1000
# A comparison sets these itself, and none of them changes what a run learns.
TRAINER_OPTIONS: Json = {
    "logger": False,
    "profiler": None,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": True,
    "default_root_dir": None,
    "num_sanity_val_steps": 0,
    "devices": 1,
    "strategy": "auto",
}


class _SilentLogger(DummyLogger):
    """Lets code that expects a logger run, and keeps nothing."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return str(self._folder)


def trainer_options(folder: Path, devices: int | list[int]) -> Json:
    own = {"devices": devices, "default_root_dir": folder, "logger": _SilentLogger(folder)}
    return TRAINER_OPTIONS | own


def is_ours(section: Json | None) -> bool:
    return bool(section and section["class_path"].startswith("lightning_sdr."))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _without_nulls(value: Any) -> Any:
    # A release that adds an option whose default is None then keeps the stored runs.
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _class_paths(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if isinstance(value.get("class_path"), str):
            yield value["class_path"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _class_paths(item)


def users_code(config: Json) -> str:
    """Fingerprint the user's files that define the config's classes and their bases."""
    sources = set()
    for class_path in _class_paths(config):
        named = pkgutil.resolve_name(class_path)
        for definition in inspect.getmro(named) if isinstance(named, type) else [named]:
            module = definition.__module__
            file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
            installed = file.is_relative_to(sys.base_prefix) or "site-packages" in file.parts
            if file.suffix == ".py" and not installed and not module.startswith("lightning_sdr."):
                # Comments, layout and a script's main block do not change what the classes do.
                statements = map(ast.unparse, ast.parse(file.read_bytes()).body)
                sources.add(digest([s for s in statements if not s.startswith("if __name__ ==")]))
            elif not file.name:  # A notebook's class has no file, only compiled methods.
                for method in filter(inspect.isfunction, [definition, *vars(definition).values()]):
                    sources.add(digest(marshal.dumps(method.__code__, 2).hex()))
    return digest(sorted(sources)) if sources else ""


@dataclass(frozen=True)
class Run:
    """Everything that decides a run's weights. Equal runs share a folder."""

    config: Json
    seed: int = 0
    dropout_off: bool = False
    code: str = ""
    # Tells a run apart from its stored twin, which did not keep this metric's best weights.
    monitor: tuple[str, str] | None = None

    @cached_property
    def key(self) -> str:
        config = _without_nulls(self.config)
        config.pop("seed_everything", None)
        config["trainer"] = {k: v for k, v in config["trainer"].items() if k not in TRAINER_OPTIONS}
        return digest([_VERSION, config, self.seed, self.dropout_off, self.code, self.monitor])

    @property
    def length(self) -> tuple[int, str]:
        """How long the run is, and whether in "steps" or "epochs"."""
        steps, epochs = (self.config["trainer"].get(key) for key in ("max_steps", "max_epochs"))
        if steps and steps > 0:
            return steps, "steps"
        return (epochs if epochs and epochs > 0 else _LIGHTNING_DEFAULT_EPOCHS), "epochs"

    def seeded(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def shortened(self, length: int) -> Self:
        config = deepcopy(self.config)
        config["trainer"][f"max_{self.length[1]}"] = length
        return replace(self, config=config)


@dataclass(frozen=True)
class Store:
    """The finished runs of every comparison under one output folder."""

    root: Path

    def folder(self, run: Run) -> Path:
        return self.root / "runs" / run.key

    def finished(self, run: Run) -> bool:
        return (self.folder(run) / "run.json").exists()

    def record(self, run: Run) -> Json:
        return read_json(self.folder(run) / "run.json", _FORMAT, _VERSION)

    def save(self, run: Run, record: Json) -> None:
        header = {"format": _FORMAT, "version": _VERSION, "seed": run.seed}
        identity = {"dropout_off": run.dropout_off, "config": run.config}
        write_json(self.folder(run) / "run.json", header | identity | record)
