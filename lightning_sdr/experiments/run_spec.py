"""What is planned: each run, with the key under which it is stored, each arm, and the whole."""

import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from lightning.pytorch import Callback, LightningDataModule, LightningModule, seed_everything

from lightning_sdr import EvolutionalDropoutCallback, WeightNoiseCallback
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import RoundingGrid, Settings
from lightning_sdr.experiments.records import Unit
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes import Run, build

NOISE_CALLBACKS = (WeightNoiseCallback, EvolutionalDropoutCallback)
_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
# A comparison sets these itself, and none of them changes what a run learns.
TRAINER_OPTIONS: Json = {
    "logger": False,
    "profiler": None,
    # Off, Lightning would refuse the user's own. The run takes them all out before they show.
    "enable_progress_bar": True,
    "enable_model_summary": True,
    "enable_checkpointing": True,
    "barebones": False,
    "default_root_dir": None,
    "devices": 1,
    "strategy": "auto",
}
_LIGHTNING_DEFAULT_EPOCHS = 1000
# Raise this in a release that changes what any run learns or scores: stored runs then train again.
REVISION = 4


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _as_data_module(made: Any) -> LightningDataModule:
    if isinstance(made, LightningDataModule):
        return made
    loaders = made if isinstance(made, tuple | list) else [made]
    given = {name: one for name, one in zip(_LOADERS, loaders, strict=False) if one is not None}
    iterable = all(hasattr(loader, "__iter__") for loader in given.values())
    if len(loaders) > len(_LOADERS) or _LOADERS[0] not in given or not iterable:
        raise RefusalError(
            "The data factory must return a lightning.pytorch.LightningDataModule or a (train, "
            f"val, test) tuple of loaders, got {type(made).__module__}.{type(made).__name__}."
        )
    methods = {name: lambda _, loader=loader: loader for name, loader in given.items()}
    data: LightningDataModule = type("Loaders", (LightningDataModule,), methods)()
    return data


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

    def build(self, callbacks: Sequence[Callback] = (), **trainer_options: Any) -> Run:
        """Seed, and call each factory or constructor once."""
        objects = self.objects
        for name, definition in objects.definitions.items():
            setattr(sys.modules["__main__"], name, definition)
        options = deepcopy(objects.trainer) | TRAINER_OPTIONS | trainer_options
        callbacks = [*deepcopy(objects.callbacks), *callbacks]
        config = self.config
        if config.get("weight_noise"):  # Every arm is validated and tuned at its exact weights.
            config = config | {"weight_noise": config["weight_noise"] | {"evaluate_rounded": False}}
        built = build(config, seed=self.seed, callbacks=callbacks, **options)
        if objects.model is None:
            return built
        seed_everything(self.seed, workers=True, verbose=False)
        model = objects.model(**objects.arguments.get("model", {}))
        if not isinstance(model, LightningModule):
            raise RefusalError(
                "The model factory must return a lightning.pytorch.LightningModule, got "
                f"{type(model).__module__}.{type(model).__name__}."
            )
        data = objects.data and _as_data_module(objects.data(**objects.arguments.get("data", {})))
        return Run(built.trainer, model, data)


@dataclass(frozen=True)
class Arm:
    """One way to train, at one point of the arm's grid.

    Attributes:
        flags: The arguments with which `fit` gets the run's config.
        changes: The values that differ from the shared config's, by dotted key.
        callbacks: Those that the arm adds to the Trainer's, as objects or a config's entries.
        rounding_grids: What its `Rounding` rules round to.
    """

    name: str
    point: Json
    run: RunSpec
    flags: list[str]
    changes: Json
    callbacks: list[Any]
    rounding_grids: set[RoundingGrid]


@dataclass(frozen=True)
class Plan:
    """`arms` has each arm at every point of its grid. A twin equals another arm, and is not run."""

    settings: Settings
    config: Json
    arms: dict[str, list[Arm]]
    twins: dict[str, str]
    notes: list[str]

    @property
    def distinct_arms(self) -> dict[str, list[Arm]]:
        return {name: tried for name, tried in self.arms.items() if name not in self.twins}
