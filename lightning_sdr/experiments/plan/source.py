"""What all arms share, and how an arm's changes to it become a run."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.plan.changes import CALLBACK, Change, flatten
from lightning_sdr.experiments.plan.describing import as_call, as_python, objects_in, visible
from lightning_sdr.experiments.plan.inspection import Inspection, inspect_model
from lightning_sdr.experiments.run_spec import Arm, RunSpec, digest
from lightning_sdr.experiments.stored import Json
from lightning_sdr.recipes.parser import METHODS

DROPOUT, NO_DROPOUT = "dropout", "no-dropout"


def is_method_key(key: str) -> bool:
    return key.partition(".")[0] in METHODS


def method_calls(config: Json) -> list[str]:
    return [as_call(kind, config[key]) for key, kind in METHODS.items() if config.get(key)]


class Source(ABC):
    """The user's factories, or configs that are adapted to factories.

    Attributes:
        overlays: Those that suit the model.
        flags: The methods' settings, which reach only the arms that use the method.
        own_noise: The changes that put back the noise which was among the Trainer's callbacks.
    """

    overlays: list[str]
    flags: list[Change]
    own_noise: list[Change]
    is_own_model = True

    @abstractmethod
    def run(self, changes: list[Change]) -> tuple[RunSpec, list[str] | None]:
        """Return the run, and the arguments with which `fit` trains it if it can."""

    def noise_in(self, config: Json) -> str | None:
        """Name a method that `config` switches on."""
        return next((key for key in METHODS if config.get(key) is not None), None)

    def would_add_noise(self, key: str) -> bool:
        return is_method_key(key) and self.shared.config.get(key.partition(".")[0]) is None

    def cautions(self) -> list[str]:
        return []

    def unused_flags(self, arms: list[Arm]) -> list[str]:
        return []

    @property
    def as_written(self) -> bool:
        """Whether the model has its dropout already, and no overlay says how to add some."""
        return DROPOUT not in self.overlays

    @cached_property
    def shared(self) -> RunSpec:
        return self.run([])[0]

    @cached_property
    def inspection(self) -> Inspection:
        return inspect_model(self.shared.make_model())

    @cached_property
    def starts_trained(self) -> bool:
        """Whether most weights are the same under two seeds, and so were loaded."""
        first = self.inspection.matrices
        second = inspect_model(self.shared.seeded(1).make_model()).matrices
        same = sum(one[0] for name, one in first.items() if second.get(name) == one)
        return 2 * same > sum(size for size, _ in first.values())

    def arm(self, name: str, written: list[Change], point: Json, place: int) -> Arm:
        """Make the arm at `point`, which has that `place` in its grid."""
        changes = [*(change for change in written if change[0] != "grid"), *point.items()]
        callbacks = [value for key, value in changes if key == CALLBACK]
        no_overlays = [("config", one) for one in [NO_DROPOUT, *[DROPOUT] * self.as_written]]
        run, flags = self.run([c for c in changes if c[0] != CALLBACK and c not in no_overlays])
        for key in ("devices", "num_nodes"):
            if run.config["trainer"].get(key) != self.shared.config["trainer"].get(key):
                raise RefusalError(f"compare trains each run on one device; no arm may set {key}.")
        usual = flatten(self.shared.config)
        objects = [(key, one) for key, value in changes for one in objects_in(value)]
        changed = {key: one for key, one in flatten(run.config).items() if one != usual.get(key)}
        if calls := list(map(as_python, callbacks)):
            changed["callbacks"] = changed.get("callbacks", []) + calls
        # Two functions in a grid may look alike, and then only their places tell them apart.
        told_apart = place if list(objects_in(point)) else None
        run = replace(
            run,
            callbacks=[*run.callbacks, *callbacks],
            calls=[*run.calls, *calls],
            dropout_off=no_overlays[0] in changes,
            identity=digest([run.identity, name, list(map(visible, objects)), told_apart]),
        )
        ids = [(key, id(one)) for key, one in objects]
        return Arm(name, point, run, changed, None if callbacks else flags, ids)
