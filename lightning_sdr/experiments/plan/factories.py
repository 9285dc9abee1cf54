"""A user's own objects: factories for the model and the data, and the Trainer's arguments."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a
from lightning_sdr.experiments.options import Options
from lightning_sdr.experiments.plan.changes import CALLBACK, Change
from lightning_sdr.experiments.run_spec import TRAINER_OPTIONS, Objects
from lightning_sdr.recipes.errors import suggestion

# Stands in a config for the factory's model, so that overlays and overrides work as they always do.
PLACEHOLDER: Change = ("model", "lightning.pytorch.LightningModule")


def _checked(name: str, factory: Any) -> Callable[..., Any]:
    made = isinstance(factory, nn.Module | LightningDataModule | DataLoader)
    if made or not callable(factory):
        raise RefusalError(
            f"{name} must be a function that makes a fresh one for each run, such as "
            f"`lambda: {type(factory).__name__}(...)`, got an instance of {type(factory).__name__}."
        )
    checked: Callable[..., Any] = factory
    return checked


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _callbacks(given: Any) -> tuple[Any, ...]:
    callbacks = tuple(given) if isinstance(given, list | tuple) else (given,) if given else ()
    for callback in callbacks:
        if not is_a(callback, "Callback"):
            raise RefusalError(f"trainer's callbacks must be Callback objects, got {callback!r}.")
    return callbacks


def read_factories(options: Options) -> tuple[list[Change], Objects]:
    """Split `model`, `data` and `trainer` into what a config can hold and what it cannot."""
    if options.config is not None and (options.model is not None or options.data is not None):
        raise RefusalError("Give a config, or factories as model and data, but not both.")
    if options.model is None and options.data is not None:
        raise RefusalError("data needs a model beside it: a function that makes your module.")
    trainer = {} if options.trainer is None else options.trainer
    if not isinstance(trainer, Mapping):
        raise RefusalError(
            "trainer must be a mapping of the Trainer's arguments, such as {'max_epochs': 3}, "
            f"got an instance of {type(trainer).__name__}."
        )
    known = inspect.signature(Trainer).parameters
    changes, objects = [], {}
    for key, value in trainer.items():
        if key not in known:
            hint = suggestion(str(key), known, "see Lightning's reference.")
            raise RefusalError(f"trainer has no argument {key!r}; {hint}")
        if key == "callbacks" or (key in TRAINER_OPTIONS and key != "devices"):
            continue
        if _is_plain(value):
            changes.append((f"trainer.{key}", value))
        else:
            objects[key] = value
    return [PLACEHOLDER] * (options.model is not None) + changes, Objects(
        model=None if options.model is None else _checked("model", options.model),
        data=None if options.data is None else _checked("data", options.data),
        callbacks=_callbacks(trainer.get("callbacks")),
        trainer=objects,
    )


def _check_arguments(name: str, factory: Any, arguments: dict[str, Any]) -> None:
    if factory is None:
        if arguments:
            raise RefusalError(f"{name}.{min(arguments)} is set, but there is no {name} factory.")
        return
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise RefusalError(
            f"The {name} factory is called with the arguments {arguments}, but {error}; a key "
            f"such as {name}.lr needs a factory such as `lambda lr=0.1: ...`."
        ) from None


def take_objects(changes: list[Change], shared: Objects) -> tuple[list[Change], Objects]:
    """Move an arm's callbacks, and its changes to the factories, out of its `changes`."""
    callbacks = tuple(value for key, value in changes if key == CALLBACK)
    objects = replace(shared, callbacks=shared.callbacks + callbacks)
    changes = [change for change in changes if change[0] != CALLBACK]
    if shared.model is None:
        return changes, objects
    factories: dict[str, Any] = {"model": shared.model, "data": shared.data}
    arguments: dict[str, dict[str, Any]] = {"model": {}, "data": {}}
    rest = []
    for key, value in changes:
        owner, _, argument = key.partition(".")
        if owner in ("optimizer", "lr_scheduler"):
            raise RefusalError(f"{key} needs a config; a factory's model makes its own optimiser.")
        if owner not in factories:
            rest.append((key, value))
        elif argument:
            arguments[owner][argument] = value
        else:
            factories[owner] = _checked(owner, value)
    for name, factory in factories.items():
        _check_arguments(name, factory, arguments[name])
    return rest, replace(objects, **factories, arguments=arguments)
