"""Runs from configs and flags, which are adapted to factories and callbacks."""

import inspect
import json
import re
import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import FILE_KEYS, Options
from lightning_sdr.experiments.plan.changes import CALLBACK, Change, as_arguments, shared_arguments
from lightning_sdr.experiments.plan.describing import as_python, objects_in, visible
from lightning_sdr.experiments.plan.settings import checked, read_configs
from lightning_sdr.experiments.plan.source import Source, is_method_key, method_calls
from lightning_sdr.experiments.plan.trainers import read_trainer, without_neutralised
from lightning_sdr.experiments.run_spec import (
    NOISE_CALLBACKS,
    TRAINER_OPTIONS,
    Arm,
    RunSpec,
    digest,
)
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes import building, resolve
from lightning_sdr.recipes.stacking import Stack, is_ours

_RATE_KEYS = ("model.dropout", "model.init_args.dropout")


def _uses(config: Json, key: str) -> bool:
    """Say whether the method that `key` belongs to is switched on."""
    if key in _RATE_KEYS:
        return bool(config["model"].get("init_args", {}).get("dropout"))
    return config.get(key.partition(".")[0]) is not None


def _split_callbacks(config: Json) -> tuple[list[Json], list[Json]]:
    """Return the entries among the Trainer's callbacks that add noise, and the others."""
    entries = config["trainer"].get("callbacks") or []
    noisy: list[Json] = []
    others: list[Json] = []
    for entry in entries if isinstance(entries, list) else [entries]:
        kind = resolve_name(entry["class_path"])
        adds_noise = isinstance(kind, type) and issubclass(kind, NOISE_CALLBACKS)
        (noisy if adds_noise else others).append(entry)
    return noisy, others


def _at_their_defaults(section: Json | None) -> Json:
    if not section or is_ours(section["class_path"]):
        return {}
    usual = inspect.signature(resolve_name(section["class_path"])).parameters
    arguments = section.get("init_args", {}).items()
    return {name: one for name, one in arguments if name in usual and one == usual[name].default}


def _resolve(changes: list[Change]) -> Json:
    config = resolve(as_arguments(changes))
    building.check_buildable(config)
    if config.get("ckpt_path"):
        raise RefusalError(
            "compare takes no ckpt_path: --resume goes on with a comparison, and a model that "
            "starts from trained weights loads them in its constructor."
        )
    return config


@dataclass(frozen=True)
class _Makers:
    """A config's factories. `definitions` are its names in `__main__`, which no job can import."""

    config: Json
    definitions: dict[str, Any]
    trainer_objects: dict[str, Any]

    def _importable(self) -> Json:
        vars(sys.modules["__main__"]).update(self.definitions)
        return self.config

    def model(self) -> Any:
        return building.build_model(self._importable())

    def data(self) -> Any:
        return building.build_part(self._importable(), "data")

    def trainer(self) -> dict[str, Any]:
        made = building.trainer_arguments(self._importable(), without=TRAINER_OPTIONS)
        given = deepcopy(self.trainer_objects)
        return made | given | {"callbacks": made["callbacks"] + given.get("callbacks", [])}


def _as_run(config: Json, trainer_objects: dict[str, Any]) -> RunSpec:
    noisy, others = _split_callbacks(config)
    callbacks, calls = building.method_callbacks(config), method_calls(config)
    if noisy:
        callbacks += building.trainer_arguments({"trainer": {"callbacks": noisy}})["callbacks"]
        calls += (added := list(map(as_python, noisy)))
        trainer = config["trainer"] | {"callbacks": others or None}
        config = config | {"trainer": trainer, "callbacks": added}
    named = set(re.findall(r'"__main__\.(\w+)', json.dumps(config)))
    makers = _Makers(
        config,
        {name: one for name, one in vars(sys.modules["__main__"]).items() if name in named},
        trainer_objects,
    )
    ours = all(config[key] and is_ours(config[key]["class_path"]) for key in ("model", "data"))
    data = makers.data if config["data"] else None
    identity = digest(visible(without_neutralised(trainer_objects)))
    return RunSpec(
        makers.model, data, makers.trainer, callbacks, calls, config, identity, seeds_itself=ours
    )


def _is_flag(key: str, overlays: list[str]) -> bool:
    """`--sdr.beta` would switch SDR on in the control too, and so would a recipe's dropout rate."""
    return is_method_key(key) or (key in _RATE_KEYS and "dropout" in overlays)


def _split_flags(base: list[Change]) -> tuple[list[Change], list[Change], Stack]:
    """Return the changes that all arms get, the methods' flags, and the stack of the former."""
    stack = Stack(shared_arguments(base))
    overlays = stack.suited_overlays()
    flags = [change for change in base if _is_flag(change[0], overlays)]
    return [change for change in base if not _is_flag(change[0], overlays)], flags, stack


class Configs(Source):
    """An arm's changes are stacked on the shared ones, as `fit` would stack them."""

    def __init__(self, base: list[Change], trainer: object) -> None:
        if "seed_everything" in dict(base):
            raise RefusalError("compare seeds each run itself; give seeds, not seed_everything.")
        given, noisy_objects = read_trainer(trainer)
        self._objects = {key: one for key, one in given.items() if list(objects_in(one))}
        stated = given.keys() - {"callbacks", *self._objects}
        base = [*base, *((f"trainer.{key}", given[key]) for key in sorted(stated))]
        self._base, self.flags, stack = _split_flags(base)
        self.overlays, self._stated = stack.suited_overlays(), stack.stated
        self._config = _resolve(self._base)
        self.is_own_model = not is_ours(self._config["model"]["class_path"])
        noisy, others = _split_callbacks(self._config)
        self.own_noise = [("trainer.callbacks+", entry) for entry in noisy]
        self.own_noise += [(CALLBACK, callback) for callback in noisy_objects]
        if noisy:
            self._base.append(("trainer.callbacks", others or None))
            self._config = _resolve(self._base)

    @override
    def run(self, changes: list[Change]) -> tuple[RunSpec, list[str] | None]:
        stack = self._base + changes
        config = _resolve(stack) if changes else self._config
        if flags := [flag for flag in self.flags if _uses(config, flag[0])]:
            # They go behind the arm's overlays, but its own overrides win.
            stack += flags + [one for one in changes if _is_flag(one[0], self.overlays)]
            config = _resolve(stack)
        for_fit = is_ours(config["model"]["class_path"]) and not self._objects
        objects = {
            key: one
            for key, one in self._objects.items()
            if key == "callbacks" or config["trainer"][key] == self._config["trainer"][key]
        }
        return _as_run(config, objects), as_arguments(stack) if for_fit else None

    @override
    def noise_in(self, config: Json) -> str | None:
        # A user's own `dropout` argument belongs to their model as written.
        has_rate = not (self.is_own_model or self.as_written) and _uses(config, _RATE_KEYS[0])
        return super().noise_in(config) or (_RATE_KEYS[0] if has_rate else None)

    @override
    def would_add_noise(self, key: str) -> bool:
        return _is_flag(key, self.overlays) and not _uses(self._config, key)

    @override
    def cautions(self) -> list[str]:
        """A LightningCLI leaves the arguments that it links out of its configs."""
        defaults = [
            f"{key}.{name}={value!r}"
            for key in ("model", "data")
            for name, value in _at_their_defaults(self._config[key]).items()
            if f"--{key}.{name}" not in self._stated
        ]
        advice = "If your own CLI links or sets one of those, give its value as a flag."
        return [f"Left at their defaults: {', '.join(defaults)}. {advice}"] if defaults else []

    @override
    def unused_flags(self, arms: list[Arm]) -> list[str]:
        return [key for key, _ in self.flags if not any(_uses(a.run.config, key) for a in arms)]


def complete_config(given: Mapping[str, Any]) -> Json:
    """Return one config that states the comparison which the `given` options ask for."""
    base, stated = read_configs(given)
    checked(Options(**{**stated, **given}))
    shared, flags, stack = _split_flags(base)
    options = stated | {key: value for key, value in given.items() if key in FILE_KEYS}
    section = {"configs": [dict(flags)]} if flags else {}
    extras = {"overlays": stack.extras["overlays"], "compare": section | options}
    config = resolve(as_arguments(shared), allow_missing=True)
    return config | {key: value for key, value in extras.items() if value}
