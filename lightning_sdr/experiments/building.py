"""From a run to its Trainer, model and data."""

import sys
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    Trainer,
    seed_everything,
)

from lightning_sdr import EvolutionalDropoutCallback, WeightNoiseCallback
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.run_spec import TRAINER_OPTIONS, RunSpec
from lightning_sdr.recipes import build

NOISE_CALLBACKS = (WeightNoiseCallback, EvolutionalDropoutCallback)
_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


@dataclass(frozen=True)
class Built:
    trainer: Trainer
    model: LightningModule
    data: LightningDataModule | None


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


def build_run(run: RunSpec, callbacks: Sequence[Callback] = (), **trainer_options: Any) -> Built:
    """Seed, and call each factory or constructor once."""
    objects = run.objects
    for name, definition in objects.definitions.items():
        setattr(sys.modules["__main__"], name, definition)
    options = deepcopy(objects.trainer) | TRAINER_OPTIONS | trainer_options
    callbacks = [*deepcopy(objects.callbacks), *callbacks]
    built = build(run.config, seed=run.seed, callbacks=callbacks, **options)
    if objects.model is None:
        return Built(built.trainer, built.model, built.data)
    seed_everything(run.seed, workers=True, verbose=False)
    model = objects.model()
    if not isinstance(model, LightningModule):
        raise RefusalError(
            "The model factory must return a lightning.pytorch.LightningModule, got "
            f"{type(model).__module__}.{type(model).__name__}."
        )
    return Built(built.trainer, model, objects.data and _as_data_module(objects.data()))
