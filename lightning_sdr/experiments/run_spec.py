"""What is planned: each run, with the key under which it is stored, each arm, and the whole."""

import hashlib
import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from lightning.pytorch import Callback, LightningDataModule, LightningModule, seed_everything

from lightning_sdr import EvolutionalDropoutCallback, Rounding, WeightNoiseCallback
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.records import Unit
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes.building import Run, make_trainer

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


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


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
class RunSpec:
    """One run: three factories, and the callbacks that its arm adds.

    Attributes:
        trainer: Makes the Trainer's arguments, with its other callbacks as a list.
        config: The settings as plain data, for the key and the report. Nothing is built from it.
        calls: The callbacks as a user would write them.
        identity: Stands in the key for the arm, and for what shows of the user's objects.
        seeds_itself: The model and the data are ours, and keep the batches the same in every arm.
        shortened_to: A length in place of the Trainer's.
    """

    model: Callable[[], Any]
    data: Callable[[], Any] | None
    trainer: Callable[[], dict[str, Any]]
    callbacks: Sequence[Any]
    calls: Sequence[str]
    config: Json
    identity: str = ""
    seeds_itself: bool = False
    dropout_off: bool = False
    shortened_to: int | None = None
    seed: int = 0

    @cached_property
    def settings_key(self) -> str:
        trainer = sorted(p for p in self.config["trainer"].items() if p[0] not in TRAINER_OPTIONS)
        config = self.config | {"trainer": trainer, "seed_everything": None}
        return digest([config, self.dropout_off, self.shortened_to])

    @property
    def key(self) -> str:
        return digest([self.settings_key, self.identity, self.seed])

    @property
    def unit(self) -> Unit:
        return "steps" if (self.config["trainer"].get("max_steps") or 0) > 0 else "epochs"

    @property
    def length(self) -> int:
        length: int = self.shortened_to or self.config["trainer"].get(f"max_{self.unit}") or 0
        return length if length > 0 else _LIGHTNING_DEFAULT_EPOCHS

    @property
    def rounding_grids(self) -> set[Any]:
        """The grids that the `Rounding` rules among the callbacks train for."""
        rules = [one.rule for one in self.callbacks if isinstance(one, WeightNoiseCallback)]
        return {rule.grid for rule in rules if isinstance(rule, Rounding) and rule.bits}

    def seeded(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def shortened(self, length: int) -> Self:
        return replace(self, shortened_to=length)

    def make_model(self) -> LightningModule:
        seed_everything(self.seed, workers=True, verbose=False)
        if not isinstance(model := self.model(), LightningModule):
            raise RefusalError(
                "The model factory must return a lightning.pytorch.LightningModule, got "
                f"{type(model).__module__}.{type(model).__name__}."
            )
        return model

    def build(self, callbacks: Sequence[Callback] = (), **trainer_options: Any) -> Run:
        """Seed, and call each factory once."""
        seed_everything(self.seed, workers=True, verbose=False)
        options = self.trainer() | TRAINER_OPTIONS | trainer_options
        if self.shortened_to:
            options[f"max_{self.unit}"] = self.shortened_to
        own = deepcopy(self.callbacks)
        for callback in own:
            if isinstance(callback, WeightNoiseCallback):
                # Every arm is validated at its exact weights, and each score rounds for itself.
                callback._step.rounds_evaluation = False
        trainer = make_trainer(options | {"callbacks": [*own, *options["callbacks"], *callbacks]})
        model = self.make_model()
        return Run(trainer, model, None if self.data is None else _as_data_module(self.data()))


@dataclass(frozen=True)
class Arm:
    """One way to train, at one point of the arm's grid.

    Attributes:
        changes: The values that differ from the shared config's, by dotted key.
        flags: The arguments with which `fit` trains it, if it can.
        objects: The keys and ids of those in its changes that no config could hold.
    """

    name: str
    point: Json
    run: RunSpec
    changes: Json
    flags: list[str] | None
    objects: list[tuple[str, int]]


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
