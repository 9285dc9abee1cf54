"""From an arm's changes to the run that they describe, with no noise leaking into other arms."""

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


class Resolver:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # `--sdr.beta` would switch SDR on in the control too: it is for the arms that have SDR.
        self._flags = [change for change in settings.base if self._is_method_key(change[0])]
        self._base = [change for change in settings.base if change not in self._flags]
        self.unused_flags = {key for key, _ in self._flags}
        self.config = resolve(as_arguments(self._base))
        self.model_as_written = not (
            is_ours(self.config["model"]) or "dropout" in settings.overlays
        )
        self._rates: dict[str, dict[str, float] | None] = {}

    def _is_method_key(self, key: str) -> bool:
        is_rate = key in _RATE_KEYS and "dropout" in self._settings.overlays
        return is_rate or key.partition(".")[0] in METHODS

    def would_add_noise(self, key: str) -> bool:
        return self._is_method_key(key) and not _uses(self.config, key)

    def run(self, changes: list[Change]) -> Run:
        wants_dropout = _DROPOUT in changes
        if self.model_as_written:
            changes = [change for change in changes if change != _DROPOUT]
        config = resolve(as_arguments(self._base + changes)) if changes else self.config
        if flags := [flag for flag in self._flags if _uses(config, flag[0])]:
            self.unused_flags -= {key for key, _ in flags}
            # They go behind the arm's overlays, but its own overrides win.
            own = [change for change in changes if self._is_method_key(change[0])]
            config = resolve(as_arguments(self._base + changes + flags + own))
        _check_supported(config)
        dropout_off = False
        if self.model_as_written:
            config, dropout_off = self._settle_dropout(config, wants_dropout)
        return Run(config, dropout_off=dropout_off, code=users_code(config))

    def _settle_dropout(self, config: Json, wanted: bool) -> tuple[Json, bool]:
        """Drop a callback with nothing to replace, and say if a user's dropout must go off."""
        rates, evolutional = self._dropout_rates(config), config["evolutional_dropout"]
        if rates == {}:
            idle = evolutional is not None and evolutional.get("p") is None
            return config | ({"evolutional_dropout": None} if idle else {}), False
        replaces_layers = evolutional is not None and not evolutional.get("after")
        written = self._dropout_rates(self.config) or {}
        sets_its_own = bool(set((rates or {}).values()) - set(written.values()))
        return config, not (wanted or replaces_layers or sets_its_own)

    def _dropout_rates(self, config: Json) -> dict[str, float] | None:
        """Return None for a model that makes its layers only when training starts."""
        key = digest(config["model"])
        if key not in self._rates:
            model = build(config, **TRAINER_OPTIONS).model
            late = is_overridden("configure_model", model)
            self._rates[key] = None if late else dropout_rates(model)
        return self._rates[key]
