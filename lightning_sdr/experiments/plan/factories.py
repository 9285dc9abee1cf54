"""Runs from a user's own objects: factories for the model and the data, and Trainer arguments."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.plan.changes import CALLBACK, Change, as_arguments
from lightning_sdr.experiments.plan.describing import as_python, shown, visible
from lightning_sdr.experiments.plan.source import Source, is_method_key, method_calls
from lightning_sdr.experiments.plan.trainers import read_trainer, without_neutralised
from lightning_sdr.experiments.run_spec import RunSpec, digest
from lightning_sdr.recipes.building import method_callbacks
from lightning_sdr.recipes.resolving import resolve_methods
from lightning_sdr.recipes.stacking import Stack

Factory = Callable[..., Any]


def _bound(name: str, factory: Any, arguments: dict[str, Any]) -> Factory:
    made = isinstance(factory, nn.Module | LightningDataModule | DataLoader)
    if made or not callable(factory):
        raise RefusalError(
            f"{name} must be a function that makes a fresh one for each run, such as "
            f"`lambda: {type(factory).__name__}(...)`, got an instance of {type(factory).__name__}."
        )
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise RefusalError(
            f"The {name} factory is called with the arguments {arguments}, but {error}; a key "
            f"such as {name}.lr needs a factory such as `lambda lr=0.1: ...`."
        ) from None
    return partial(factory, **arguments)


class Factories(Source):
    """An arm's `model.lr` is an argument of the factory, and its overlays become callbacks."""

    def __init__(self, model: Factory, data: Factory | None, trainer: object) -> None:
        self._factories = {"model": model, "data": data}
        self._trainer, noisy = read_trainer(trainer)
        self.own_noise = [(CALLBACK, callback) for callback in noisy]
        self.overlays, self.flags = Stack([]).suited_overlays(), []

    @override
    def run(self, changes: list[Change]) -> tuple[RunSpec, None]:
        factories = dict(self._factories)
        arguments: dict[str, dict[str, Any]] = {"model": {}, "data": {}, "trainer": {}}
        of_methods = []
        for key, value in changes:
            owner, _, argument = key.partition(".")
            if key == "config" or is_method_key(key):
                of_methods.append((key, value))
            elif key in factories:
                factories[key] = value
            elif owner in arguments and (argument or isinstance(value, Mapping)):
                arguments[owner] |= {argument: value} if argument else value
            else:
                raise RefusalError(
                    f"{key} cannot be set beside factories; a key starts with model., data., "
                    "trainer. or a method's name, and a factory's model makes its own optimiser."
                )
        if factories["data"] is None and arguments["data"]:
            raise RefusalError(
                f"data.{min(arguments['data'])} is set, but there is no data factory."
            )
        wanted = ["model"] if factories["data"] is None else list(factories)
        bound = {key: _bound(key, factories[key], arguments[key]) for key in wanted}
        methods = resolve_methods(as_arguments(of_methods)) if of_methods else {}
        trainer, noisy = read_trainer(self._trainer | arguments["trainer"])
        bearing = without_neutralised(trainer)
        settings = [bearing[key] for key in sorted(bearing) if key != "devices"]
        config = {
            key: {"factory": "yours" if factories[key] is self._factories[key] else factories[key]}
            | arguments[key]
            for key in bound
        }
        run = RunSpec(
            model=bound["model"],
            data=bound.get("data"),
            trainer=partial(deepcopy, trainer),
            callbacks=[*method_callbacks(methods), *noisy],
            calls=[*method_calls(methods), *map(as_python, noisy)],
            config=shown({"trainer": bearing} | config | methods),
            identity=digest(list(map(visible, [*bound.values(), *settings]))),
        )
        return run, None
