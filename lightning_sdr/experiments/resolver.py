"""From an arm's changes to the run that they describe, with no noise leaking into other arms."""

from pkgutil import resolve_name

from lightning.pytorch.callbacks import ModelSummary, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_sdr.experiments.changes import Change, as_arguments
from lightning_sdr.experiments.dropout_switch import dropout_rates
from lightning_sdr.experiments.files import Json
from lightning_sdr.experiments.runs import TRAINER_OPTIONS, Run, digest, is_ours, users_code
from lightning_sdr.experiments.settings import Settings
from lightning_sdr.recipes import build, resolve

METHODS = ("sdr", "evolutional_dropout")
_RATE_KEYS = ("model.dropout", "model.init_args.dropout")
_DROPOUT: Change = ("config", "dropout")


def _uses(config: Json, key: str) -> bool:
    """Say whether the method that `key` belongs to is switched on."""
    if key in _RATE_KEYS:
        return bool(config["model"].get("init_args", {}).get("dropout"))
    return config[key.partition(".")[0]] is not None


def _check_supported(config: Json) -> None:
    devices = config["trainer"].get("devices", 1)
    if devices not in ("auto", 1, "1") or config["trainer"].get("num_nodes", 1) != 1:
        raise ValueError(
            f"compare trains each run on one device, but trainer.devices is {devices!r}; use "
            "--jobs to train several runs at once, and CUDA_VISIBLE_DEVICES to choose GPUs."
        )
    if config.get("ckpt_path"):
        raise ValueError(
            "compare takes no ckpt_path: it resumes by itself, and a model that starts from "
            "trained weights loads them in its constructor."
        )


def _resolve(changes: list[Change]) -> Json:
    """Leave out progress bars and summaries, which Lightning refuses when they are switched off."""
    config = resolve(as_arguments(changes))
    if not (callbacks := config["trainer"].get("callbacks")):
        return config
    kept = [
        callback
        for callback in (callbacks if isinstance(callbacks, list) else [callbacks])
        if not issubclass(resolve_name(callback["class_path"]), ProgressBar | ModelSummary)
    ]
    return config | {"trainer": config["trainer"] | {"callbacks": kept}}


class Resolver:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if "seed_everything" in dict(settings.base):
            raise ValueError("compare seeds each run itself; give seeds, not seed_everything.")
        # `--sdr.beta` would switch SDR on in the control too: it is for the arms that have SDR.
        self._flags = [change for change in settings.base if self._is_method_key(change[0])]
        self._base = [change for change in settings.base if change not in self._flags]
        self.unused_flags = {key for key, _ in self._flags}
        self.config = _resolve(self._base)
        self.model_as_written = "dropout" not in settings.overlays
        self._rates: dict[str, dict[str, float] | None] = {}

    def _is_method_key(self, key: str) -> bool:
        is_rate = key in _RATE_KEYS and "dropout" in self._settings.overlays
        return is_rate or key.partition(".")[0] in METHODS

    def would_add_noise(self, key: str) -> bool:
        return self._is_method_key(key) and not _uses(self.config, key)

    def noise_in(self, run: Run) -> str | None:
        """Name a method that is on in `run`. A user's own `dropout` argument may mean anything."""
        known_rate = is_ours(run.config["model"]) or not self.model_as_written
        keys = [*METHODS, *([_RATE_KEYS[0]] if known_rate and not run.dropout_off else [])]
        return next((key for key in keys if _uses(run.config, key)), None)

    def run(self, changes: list[Change], shared: list[Change]) -> Run:
        """`shared` are those of the changes that the other arms get too."""
        wants_dropout = _DROPOUT in changes
        if self.model_as_written:
            changes = [change for change in changes if change != _DROPOUT]
        config = _resolve(self._base + changes) if changes else self.config
        if flags := [flag for flag in self._flags if _uses(config, flag[0])]:
            self.unused_flags -= {key for key, _ in flags}
            # They go behind the arm's overlays, but its own overrides win.
            own = [change for change in changes if self._is_method_key(change[0])]
            config = _resolve(self._base + changes + flags + own)
        _check_supported(config)
        dropout_off = False
        if self.model_as_written:
            config, dropout_off = self._settle_dropout(config, wants_dropout, shared)
        return Run(config, dropout_off=dropout_off, code=users_code(config))

    def _settle_dropout(
        self, config: Json, wanted: bool, shared: list[Change]
    ) -> tuple[Json, bool]:
        """Drop a callback with nothing to replace, and say if a user's dropout must go off."""
        rates, evolutional = self._dropout_rates(config), config["evolutional_dropout"]
        if rates == {}:
            idle = evolutional is not None and evolutional.get("p") is None
            return config | ({"evolutional_dropout": None} if idle else {}), False
        replaces_layers = evolutional is not None and not evolutional.get("after")
        common = _resolve(self._base + shared) if shared else self.config
        written = self._dropout_rates(common) or {}
        sets_its_own = any(
            rate != written[name] if name in written else rate not in written.values()
            for name, rate in (rates or {}).items()
        )
        return config, not (wanted or replaces_layers or sets_its_own)

    def _dropout_rates(self, config: Json) -> dict[str, float] | None:
        """Return None for a model that makes its layers only when training starts."""
        key = digest(config["model"])
        if key not in self._rates:
            model = build(config, **TRAINER_OPTIONS).model
            late = is_overridden("configure_model", model)
            self._rates[key] = None if late else dropout_rates(model)
        return self._rates[key]
