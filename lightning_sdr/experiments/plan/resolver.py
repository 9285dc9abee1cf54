"""From an arm's changes to the run that they describe, with no noise leaking into other arms."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from lightning.pytorch.callbacks import ModelSummary, ProgressBar

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.building import NOISE_CALLBACKS
from lightning_sdr.experiments.plan.changes import CALLBACK, Change, as_arguments
from lightning_sdr.experiments.plan.factories import take_objects
from lightning_sdr.experiments.plan.fingerprint import fingerprint, named_code
from lightning_sdr.experiments.plan.inspection import Inspection, inspect_model, is_pretrained
from lightning_sdr.experiments.plan.settings import Settings
from lightning_sdr.experiments.run_spec import Objects, RunSpec, digest
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes import resolve
from lightning_sdr.recipes.parser import METHODS
from lightning_sdr.recipes.stacking import is_ours

NO_DROPOUT = "no-dropout"
_RATE_KEYS = ("model.dropout", "model.init_args.dropout")
_DROPOUT: Change = ("config", "dropout")
_NO_DROPOUT: Change = ("config", NO_DROPOUT)


def _uses(config: Json, key: str) -> bool:
    """Say whether the method that `key` belongs to is switched on."""
    if key in _RATE_KEYS:
        return bool(config["model"].get("init_args", {}).get("dropout"))
    return config.get(key.partition(".")[0]) is not None


def _is_one_of(spec: Json, kinds: tuple[type, ...]) -> bool:
    named = resolve_name(spec["class_path"])
    return isinstance(named, type) and issubclass(named, kinds)


def configured_callbacks(config: Json) -> list[Json]:
    callbacks = config["trainer"].get("callbacks") or []
    return callbacks if isinstance(callbacks, list) else [callbacks]


def _resolve(changes: list[Change]) -> Json:
    """Leave out progress bars and summaries, which Lightning refuses when they are switched off."""
    config = resolve(as_arguments(changes))
    if config.get("ckpt_path"):
        raise RefusalError(
            "compare takes no ckpt_path: it resumes by itself, and a model that starts from "
            "trained weights loads them in its constructor."
        )
    callbacks = configured_callbacks(config)
    kept = [spec for spec in callbacks if not _is_one_of(spec, (ProgressBar, ModelSummary))]
    return config | {"trainer": config["trainer"] | {"callbacks": kept or None}}


class Resolver:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if "seed_everything" in dict(settings.base):
            raise RefusalError("compare seeds each run itself; give seeds, not seed_everything.")
        self.has_factories = settings.objects.model is not None
        self.model_as_written = "dropout" not in settings.overlays
        # `--sdr.beta` would switch SDR on in the control too: it is for the arms that have SDR.
        self.flags = [change for change in settings.base if self._is_method_key(change[0])]
        self.unused_flags = {key for key, _ in self.flags}
        self._base = [change for change in settings.base if not self._is_method_key(change[0])]
        self.config = _resolve(self._base)
        self.objects = settings.objects
        self.own_noise = self._set_own_noise_aside()
        self._inspections: dict[str, Inspection] = {}
        self._fingerprints: dict[int, tuple[object, str]] = {}

    def _set_own_noise_aside(self) -> list[Change]:
        """Take noise out of the Trainer's callbacks, and return the changes that put it back."""
        specs, objects = configured_callbacks(self.config), self.objects.callbacks
        noisy = [spec for spec in specs if _is_one_of(spec, NOISE_CALLBACKS)]
        if noisy:
            self._base.append(("trainer.callbacks", [spec for spec in specs if spec not in noisy]))
            self.config = _resolve(self._base)
        quiet = tuple(one for one in objects if not isinstance(one, NOISE_CALLBACKS))
        self.objects = replace(self.objects, callbacks=quiet)
        return [
            *(("trainer.callbacks+", spec) for spec in noisy),
            *((CALLBACK, one) for one in objects if isinstance(one, NOISE_CALLBACKS)),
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

    def dropout_rates(self) -> dict[str, float] | None:
        return self._inspect(self.config, self.objects).dropout

    def uneven_weights(self) -> list[str]:
        grouped = self._settings.question.group_size is not None
        return self._inspect(self.config, self.objects).uneven if grouped else []

    def starts_trained(self) -> bool:
        if self._settings.options.pretrained is not None:
            return self._settings.options.pretrained
        if is_ours(self.config["model"]["class_path"]):
            return False
        return is_pretrained(*(self._inspect(self.config, self.objects, seed) for seed in (0, 1)))

    def run(self, changes: list[Change], shared: list[Change]) -> tuple[RunSpec, list[Change]]:
        """Return the run, and the arguments of `fit` that give its config.

        `shared` are those of the changes that the other arms get too.
        """
        changes, objects = take_objects(changes, self.objects)
        wants_dropout, wants_none = _DROPOUT in changes, _NO_DROPOUT in changes
        ours_to_read = [_NO_DROPOUT, *[_DROPOUT] * self.model_as_written]
        changes = [change for change in changes if change not in ours_to_read]
        stack = self._base + changes
        config = _resolve(stack) if changes else self.config
        if flags := [flag for flag in self.flags if _uses(config, flag[0])]:
            self.unused_flags -= {key for key, _ in flags}
            # They go behind the arm's overlays, but its own overrides win.
            stack += flags + [change for change in changes if self._is_method_key(change[0])]
            config = _resolve(stack)
        dropout_off = wants_none
        if self.model_as_written and not self.has_factories:
            config, unwanted = self._settle_dropout(config, wants_dropout, shared)
            dropout_off |= unwanted
        named = named_code(config)
        in_main = [path.split(".")[1] for path in named if path.startswith("__main__.")]
        objects = replace(objects, definitions={n: resolve_name(f"__main__.{n}") for n in in_main})
        methods = [method for key, method in METHODS.items() if config.get(key) is not None]
        parts = [*named.values(), *methods, objects.model, objects.data, *objects.callbacks]
        code = digest([self._fingerprint(part) for part in [*parts, objects.trainer]])
        return RunSpec(config, objects, code, dropout_off), stack

    def _fingerprint(self, part: Any) -> str:
        # Taken once: a factory may hold a whole data set, and calling it may change its state.
        if id(part) not in self._fingerprints:
            inner = getattr(part, "func", None) if hasattr(part, "keywords") else None
            whole = (self._fingerprint(inner), part.args, part.keywords) if inner else part
            self._fingerprints[id(part)] = part, fingerprint(whole)
        return self._fingerprints[id(part)][1]

    def _settle_dropout(
        self, config: Json, wanted: bool, shared: list[Change]
    ) -> tuple[Json, bool]:
        """Drop a callback with nothing to replace, and say if a user's dropout must go off."""
        rates = self._inspect(config, self.objects).dropout
        evolutional = config["evolutional_dropout"]
        if rates == {}:
            idle = evolutional is not None and evolutional.get("p") is None
            return config | ({"evolutional_dropout": None} if idle else {}), False
        replaces_layers = evolutional is not None and not evolutional.get("after")
        common = _resolve(self._base + shared) if shared else self.config
        written = self._inspect(common, self.objects).dropout or {}
        sets_its_own = any(
            rate != written[name] if name in written else rate not in written.values()
            for name, rate in (rates or {}).items()
        )
        return config, not (wanted or replaces_layers or sets_its_own)

    def _inspect(self, config: Json, objects: Objects, seed: int = 0) -> Inspection:
        key = digest([config["model"], seed])
        if key not in self._inspections:
            for factory in (objects.model, objects.data):
                self._fingerprint(factory)
            run = RunSpec(config, Objects(model=objects.model), seed=seed)
            self._inspections[key] = inspect_model(run, self._settings.question.group_size)
        return self._inspections[key]
