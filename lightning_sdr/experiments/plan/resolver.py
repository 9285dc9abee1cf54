"""From an arm's changes to the `Arm`, with no noise leaking into the others."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from lightning_sdr import Rounding, WeightNoiseCallback
from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import RoundingGrid
from lightning_sdr.experiments.plan.changes import (
    CALLBACK,
    Change,
    as_arguments,
    flatten,
    shared_arguments,
)
from lightning_sdr.experiments.plan.factories import take_objects
from lightning_sdr.experiments.plan.identity import Identifier
from lightning_sdr.experiments.plan.inspection import Inspection, inspect_model, is_pretrained
from lightning_sdr.experiments.run_spec import NOISE_CALLBACKS, Arm, Objects, RunSpec, digest
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes import resolve
from lightning_sdr.recipes.parser import METHODS
from lightning_sdr.recipes.stacking import Stack, is_ours

NO_DROPOUT = "no-dropout"
_RATE_KEYS = ("model.dropout", "model.init_args.dropout")
_DROPOUT: Change = ("config", "dropout")
_NO_DROPOUT: Change = ("config", NO_DROPOUT)


def _uses(config: Json, key: str) -> bool:
    """Say whether the method that `key` belongs to is switched on."""
    if key in _RATE_KEYS:
        return bool(config["model"].get("init_args", {}).get("dropout"))
    return config.get(key.partition(".")[0]) is not None


def _is_a(callback: Any, kinds: tuple[type, ...]) -> bool:
    """`callback` is an object, or a config's entry for one."""
    kind = resolve_name(callback["class_path"]) if isinstance(callback, dict) else type(callback)
    return isinstance(kind, type) and issubclass(kind, kinds)


def _configured_callbacks(config: Json) -> list[Json]:
    callbacks = config["trainer"].get("callbacks") or []
    return callbacks if isinstance(callbacks, list) else [callbacks]


def _resolve(changes: list[Change]) -> Json:
    config = resolve(as_arguments(changes))
    if config.get("ckpt_path"):
        raise RefusalError(
            "compare takes no ckpt_path: it resumes by itself, and a model that starts from "
            "trained weights loads them in its constructor."
        )
    return config


def _grid(rule: Any) -> Any:
    """Return the grid of a `Rounding`, which is an object or a config's entry for one."""
    if isinstance(rule, dict):
        return rule.get("init_args", {}).get("bits") and rule["init_args"].get("grid")
    return isinstance(rule, Rounding) and rule.bits and rule.grid


def _grids(config: Json, callbacks: list[Any]) -> set[RoundingGrid]:
    rules = [
        one.get("init_args", {}).get("rule") if isinstance(one, dict) else one.rule
        for one in callbacks
        if _is_a(one, (WeightNoiseCallback,))
    ]
    return set(filter(None, map(_grid, [*rules, config.get("weight_noise", {}).get("rule")])))


class Resolver:
    """`config` and `objects` are what all the arms share."""

    def __init__(self, base: list[Change], objects: Objects, group_size: int | None) -> None:
        if "seed_everything" in dict(base):
            raise RefusalError("compare seeds each run itself; give seeds, not seed_everything.")
        stack = Stack(shared_arguments(base))
        self.overlays = stack.suited_overlays()
        self._defines_sdr = bool(stack.extras["overlays"].get("sdr"))
        self._group_size = group_size
        self.has_factories = objects.model is not None
        self.model_as_written = "dropout" not in self.overlays
        # `--sdr.beta` would switch SDR on in the control too: it is for the arms that have SDR.
        self.flags = [change for change in base if self._is_method_key(change[0])]
        self.unused_flags = {key for key, _ in self.flags}
        self._base = [change for change in base if not self._is_method_key(change[0])]
        self.config, self.objects = _resolve(self._base), objects
        self.is_own_model = not is_ours(self.config["model"]["class_path"])
        self.own_noise = self._set_own_noise_aside()
        self._inspections: dict[str, Inspection] = {}
        self.identifier = Identifier()

    def _set_own_noise_aside(self) -> list[Change]:
        """Take noise out of the Trainer's callbacks, and return the changes that put it back."""
        specs, objects = _configured_callbacks(self.config), self.objects.callbacks
        if noisy := [spec for spec in specs if _is_a(spec, NOISE_CALLBACKS)]:
            self._base.append(("trainer.callbacks", [spec for spec in specs if spec not in noisy]))
            self.config = _resolve(self._base)
        quiet = tuple(one for one in objects if not _is_a(one, NOISE_CALLBACKS))
        self.objects = replace(self.objects, callbacks=quiet)
        return [
            *(("trainer.callbacks+", spec) for spec in noisy),
            *((CALLBACK, one) for one in objects if _is_a(one, NOISE_CALLBACKS)),
        ]

    def _is_method_key(self, key: str) -> bool:
        is_rate = key in _RATE_KEYS and not self.model_as_written
        return is_rate or key.partition(".")[0] in METHODS

    def would_add_noise(self, key: str) -> bool:
        return self._is_method_key(key) and not _uses(self.config, key)

    def noise_in(self, run: RunSpec) -> str | None:
        """Name a method that is on in `run`. A user's own `dropout` argument may mean anything."""
        known_rate = is_ours(run.config["model"]["class_path"]) or not self.model_as_written
        keys = [*METHODS, *([_RATE_KEYS[0]] if known_rate and not run.dropout_off else [])]
        return next((key for key in keys if _uses(run.config, key)), None)

    def starts_trained(self, told: bool | None) -> bool:
        if told is not None:
            return told
        return self.is_own_model and is_pretrained(self.inspect(), self.inspect(seed=1))

    def arm(self, name: str, written: list[Change], point: Json, shared: Json) -> Arm:
        """`shared` is the part of the grid's `point` that the other arms get too."""
        written = [*(change for change in written if change[0] != "grid"), *point.items()]
        changes, objects = take_objects(written, self.objects)
        config, stack = self._configure(changes)
        for key in ("devices", "num_nodes"):
            if config["trainer"].get(key) != self.config["trainer"].get(key):
                raise RefusalError(f"compare trains each run on one device; no arm may set {key}.")
        dropout_off = _NO_DROPOUT in changes
        if self.model_as_written and not self.has_factories:
            config, unwanted = self._settle_dropout(config, _DROPOUT in changes, shared)
            dropout_off |= unwanted
        usual, common = flatten(self.config), _configured_callbacks(self.config)
        changed = {key: value for key, value in flatten(config).items() if value != usual.get(key)}
        if self.has_factories:
            changed |= {k: v for k, v in written if k.partition(".")[0] in ("model", "data")}
        added = [spec for spec in _configured_callbacks(config) if spec not in common]
        if added := added + list(objects.callbacks[len(self.objects.callbacks) :]):
            changed.pop("trainer.callbacks", None)
        run = replace(self.identifier.run(config, objects), dropout_off=dropout_off)
        return Arm(name, point, run, as_arguments(stack), changed, added, _grids(config, added))

    def _configure(self, changes: list[Change]) -> tuple[Json, list[Change]]:
        """Return the arm's config, and the changes with which `fit` gets it."""
        ours_to_read = [_NO_DROPOUT, *[_DROPOUT] * self.model_as_written]
        changes = [change for change in changes if change not in ours_to_read]
        if self.is_own_model and not self._defines_sdr:
            # The overlay is the paper's setting, but a user will write StochasticDeltaRule().
            changes = [("sdr", {}) if one == ("config", "sdr") else one for one in changes]
        stack = self._base + changes
        config = _resolve(stack) if changes else self.config
        if flags := [flag for flag in self.flags if _uses(config, flag[0])]:
            self.unused_flags -= {key for key, _ in flags}
            # They go behind the arm's overlays, but its own overrides win.
            stack += flags + [
                one for one in changes if one[1] != {} and self._is_method_key(one[0])
            ]
            config = _resolve(stack)
        return config, stack

    def _settle_dropout(self, config: Json, wanted: bool, shared: Json) -> tuple[Json, bool]:
        """Drop a callback with nothing to replace, and say if a user's dropout must go off."""
        rates, evolutional = self.inspect(config).dropout, config["evolutional_dropout"]
        if rates == {}:
            idle = evolutional is not None and evolutional.get("p") is None
            return config | ({"evolutional_dropout": None} if idle else {}), False
        replaces_layers = evolutional is not None and not evolutional.get("after")
        common = _resolve([*self._base, *shared.items()]) if shared else self.config
        written = self.inspect(common).dropout or {}
        sets_its_own = any(
            rate != written[name] if name in written else rate not in written.values()
            for name, rate in (rates or {}).items()
        )
        return config, not (wanted or replaces_layers or sets_its_own)

    def inspect(self, config: Json | None = None, seed: int = 0) -> Inspection:
        """Build the model of `config`, by default the shared one."""
        config = config or self.config
        key = digest([config["model"], seed])
        if key not in self._inspections:
            self.identifier.run(config, self.objects)  # Now, while the factories are unused.
            model = RunSpec(config, Objects(model=self.objects.model), seed=seed).build().model
            self._inspections[key] = inspect_model(model, self._group_size)
        return self._inspections[key]
