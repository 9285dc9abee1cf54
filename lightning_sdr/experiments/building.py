"""From a run to its Trainer, model and data."""

import sys
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    seed_everything,
)

from lightning_sdr import EvolutionalDropoutCallback, WeightNoiseCallback
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.run_spec import TRAINER_OPTIONS, RunSpec
from lightning_sdr.recipes import Run, build

NOISE_CALLBACKS = (WeightNoiseCallback, EvolutionalDropoutCallback)
_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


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


def build_run(run: RunSpec, callbacks: Sequence[Callback] = (), **trainer_options: Any) -> Run:
    """Seed, and call each factory or constructor once."""
    objects = run.objects
    for name, definition in objects.definitions.items():
        setattr(sys.modules["__main__"], name, definition)
    options = deepcopy(objects.trainer) | TRAINER_OPTIONS | trainer_options
    callbacks = [*deepcopy(objects.callbacks), *callbacks]
    config = run.config
    if config.get("weight_noise"):  # Every arm is validated, tuned and drawn at its exact weights.
        config = config | {"weight_noise": config["weight_noise"] | {"evaluate_rounded": False}}
    built = build(config, seed=run.seed, callbacks=callbacks, **options)
    if objects.model is None:
        return built
    seed_everything(run.seed, workers=True, verbose=False)
    model = objects.model(**objects.arguments.get("model", {}))
    if not isinstance(model, LightningModule):
        raise RefusalError(
            "The model factory must return a lightning.pytorch.LightningModule, got "
            f"{type(model).__module__}.{type(model).__name__}."
        )
    data = objects.data and _as_data_module(objects.data(**objects.arguments.get("data", {})))
    return Run(built.trainer, model, data)
