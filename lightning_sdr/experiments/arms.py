"""From a comparison's settings to its arms, each with the runs that it may be tuned over."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_sdr._checks import check_choice
from lightning_sdr.experiments.changes import Change, as_arguments, grid_points, parse_changes
from lightning_sdr.experiments.dropout_switch import dropout_rates
from lightning_sdr.experiments.files import Json
from lightning_sdr.experiments.runs import TRAINER_OPTIONS, Run, digest, is_ours, users_code
from lightning_sdr.experiments.settings import Settings
from lightning_sdr.experiments.training import ALWAYS_MONITORED
from lightning_sdr.recipes import build, resolve

CONTROL = "none"
_USUAL_OVERLAYS = ("dropout", "evolutional-dropout", "sdr")
_METHODS = ("sdr", "evolutional_dropout")
_DROPOUT: Change = ("config", "dropout")


@dataclass(frozen=True)
class Arm:
    name: str
    points: list[dict[str, Any]]
    candidates: list[Run]
    identical_to: str | None = None


class _Resolver:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # `--sdr.beta` would switch SDR on in the control too: it is for the arms that have SDR.
        self._method_flags = [c for c in settings.base if c[0].partition(".")[0] in _METHODS]
        self._base = [change for change in settings.base if change not in self._method_flags]
        self.unused_flags = {key for key, _ in self._method_flags}
        self.config = resolve(as_arguments(self._base))
        self.model_as_written = not is_ours(self.config["model"]) and (
            "dropout" not in settings.overlays
        )
        self._rates: dict[str, dict[str, float] | None] = {}

    def run(self, changes: list[Change]) -> Run:
        wants_dropout = _DROPOUT in changes
        if self.model_as_written:
            changes = [change for change in changes if change != _DROPOUT]
        config = resolve(as_arguments(self._base + changes)) if changes else self.config
        if flags := [c for c in self._method_flags if config[c[0].partition(".")[0]] is not None]:
            self.unused_flags -= {key for key, _ in flags}
            own = max((i + 1 for i, (key, _) in enumerate(changes) if key == "config"), default=0)
            config = resolve(as_arguments(self._base + changes[:own] + flags + changes[own:]))
        _check_one_device(config["trainer"])
        dropout_off = False
        if self.model_as_written:
            rates, evolutional = self._dropout_rates(config), config["evolutional_dropout"]
            if rates == {} and evolutional is not None and evolutional.get("p") is None:
                config = config | {"evolutional_dropout": None}
            replaces_layers = evolutional is not None and not evolutional.get("after")
            sets_its_own = rates != self._dropout_rates(self.config) and (
                config["model"]["class_path"] == self.config["model"]["class_path"]
            )
            dropout_off = rates != {} and not (wants_dropout or replaces_layers or sets_its_own)
        monitor = (self._settings.metric, self._settings.mode)
        extra = self._settings.early_stopping and monitor not in ALWAYS_MONITORED
        return Run(config, 0, dropout_off, users_code(config), monitor if extra else None)

    def _dropout_rates(self, config: Json) -> dict[str, float] | None:
        """Return None for a model that makes its layers only when training starts."""
        key = digest(config["model"])
        if key not in self._rates:
            model = build(config, **TRAINER_OPTIONS).model
            late = is_overridden("configure_model", model)
            self._rates[key] = None if late else dropout_rates(model)
        return self._rates[key]


def _check_one_device(trainer: Json) -> None:
    devices = trainer.get("devices", 1)
    if devices not in ("auto", 1, "1") or trainer.get("num_nodes", 1) != 1:
        raise ValueError(
            f"compare trains each run on one device, but trainer.devices is {devices!r}; use "
            "--jobs to train several runs at once, and CUDA_VISIBLE_DEVICES to choose GPUs."
        )


def _written_arms(settings: Settings, resolver: _Resolver) -> dict[str, object]:
    written = settings.arms or settings.recipe_arms
    if not written:
        usable = [*settings.overlays, *(["dropout"] if resolver.model_as_written else [])]
        written = [name for name in _USUAL_OVERLAYS if name in usable]
    if isinstance(written, Mapping):
        return {str(name): arm for name, arm in written.items()}
    names = [written] if isinstance(written, str) else written
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"arms must be a list of names or a mapping, got {written!r}.")
    known = settings.recipe_arms if isinstance(settings.recipe_arms, Mapping) else {}
    control = next(iter(known), CONTROL)
    for method in _METHODS:
        if resolver.config[method] is not None:
            raise ValueError(
                f"The config switches {method} on, so the control would have it too; leave it "
                "out of --config and name its overlay in --arms."
            )
    arms = {control: known.get(control)}
    for name in names:
        arms[name] = known.get(name, [] if name == CONTROL else name.split("+"))
    return arms


def _points(name: str, shared: object, own: object) -> list[dict[str, Any]]:
    if isinstance(shared, Mapping) and isinstance(own, Mapping):
        return grid_points(f"The grid of arm {name!r}", {**shared, **own})
    own_points = grid_points(f"The grid of arm {name!r}", own)
    return [common | point for common in grid_points("grid", shared) for point in own_points]


def plan_arms(settings: Settings) -> tuple[Json, list[Arm], str]:
    """Return the config that the arms share, the arms, and the baseline's name."""
    resolver = _Resolver(settings)
    planned: dict[str, tuple[list[Change], list[dict[str, Any]]]] = {}
    for name, written in _written_arms(settings, resolver).items():
        items = list(written) if isinstance(written, list | tuple) else [written]
        changes = parse_changes(f"Arm {name!r}", [item for item in items if item is not None])
        points = _points(name, settings.grid, dict(changes).get("grid"))
        planned[name] = [change for change in changes if change[0] != "grid"], points
    baseline = settings.baseline or next(iter(planned))
    check_choice("baseline", baseline, planned)
    if len({len(points) for _, points in planned.values()}) > 1:
        sizes = ", ".join(f"{name} {len(points)}" for name, (_, points) in planned.items())
        raise ValueError(f"Every arm must be tuned over equally many settings, got {sizes}.")

    arms = {
        name: Arm(name, points, [resolver.run([*changes, *point.items()]) for point in points])
        for name, (changes, points) in planned.items()
    }
    for key in resolver.unused_flags:
        raise ValueError(f"--{key} would change nothing: no arm uses that method.")
    originals: dict[frozenset[str], str] = {}
    for name in sorted(arms, key=lambda name: name != baseline):
        original = originals.setdefault(frozenset(run.key for run in arms[name].candidates), name)
        if original != name:
            arms[name] = replace(arms[name], identical_to=original)
    return resolver.config, list(arms.values()), baseline
