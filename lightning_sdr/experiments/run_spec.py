"""One training run as it is asked for, and the key under which it is stored."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from lightning_sdr.experiments.stored import Json

Unit = Literal["epochs", "steps"]

# A comparison sets these itself, and none of them changes what a run learns.
TRAINER_OPTIONS: Json = {
    "logger": False,
    "profiler": None,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": True,
    "barebones": False,
    "default_root_dir": None,
    "devices": 1,
    "strategy": "auto",
}
_LIGHTNING_DEFAULT_EPOCHS = 1000
# Raise this in a release that changes what any run learns or scores: stored runs then train again.
REVISION = 3


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Objects:
    """The parts of a run that no config can hold. `trainer` holds arguments of the Trainer."""

    model: Callable[[], Any] | None = None
    data: Callable[[], Any] | None = None
    callbacks: tuple[Any, ...] = ()
    trainer: Json = field(default_factory=dict)
    # The keyword arguments of each factory, under "model" and "data".
    arguments: dict[str, Json] = field(default_factory=dict)
    # What the config names in `__main__`, which another process cannot import.
    definitions: Json = field(default_factory=dict)


@dataclass(frozen=True)
class RunSpec:
    """What decides a run's weights. `code` digests its classes and objects, which name `paths`."""

    config: Json
    objects: Objects = field(default_factory=Objects)
    code: str = ""
    paths: list[str] = field(default_factory=list)
    dropout_off: bool = False
    seed: int = 0

    @cached_property
    def key(self) -> str:
        trainer = self.config["trainer"] | TRAINER_OPTIONS
        config = self.config | {"trainer": trainer, "seed_everything": None}
        return digest([REVISION, config, self.code, self.dropout_off, self.seed])

    @property
    def unit(self) -> Unit:
        return "steps" if (self.config["trainer"].get("max_steps") or 0) > 0 else "epochs"

    @property
    def length(self) -> int:
        length: int = self.config["trainer"].get(f"max_{self.unit}") or 0
        return length if length > 0 else _LIGHTNING_DEFAULT_EPOCHS

    def seeded(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def shortened(self, length: int) -> Self:
        trainer = self.config["trainer"] | {f"max_{self.unit}": length}
        return replace(self, config=self.config | {"trainer": trainer})
