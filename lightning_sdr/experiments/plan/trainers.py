"""The Trainer's arguments as a user gives them in Python."""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary, ProgressBar

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a
from lightning_sdr.experiments.run_spec import NOISE_CALLBACKS, TRAINER_OPTIONS
from lightning_sdr.recipes.errors import suggestion


def read_trainer(given: object) -> tuple[dict[str, Any], list[Any]]:
    """Return the arguments that a run uses, and apart from them the callbacks that add noise."""
    if not isinstance(given, Mapping):
        raise RefusalError(
            "trainer must be a mapping of the Trainer's arguments, such as {'max_epochs': 3}, "
            f"got an instance of {type(given).__name__}."
        )
    known = inspect.signature(Trainer).parameters
    for key, value in given.items():
        if key not in known:
            hint = suggestion(str(key), known, "see Lightning's reference.")
            raise RefusalError(f"trainer has no argument {key!r}; {hint}")
        if key in ("max_epochs", "max_steps") and value is not None:
            check_integer(f"trainer's {key}", value, -1)
    callbacks = given.get("callbacks") or []
    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in callbacks:
        if not is_a(callback, "Callback"):
            raise RefusalError(f"trainer's callbacks must be Callback objects, got {callback!r}.")
    ignored = TRAINER_OPTIONS.keys() - {"devices"}
    used = {key: value for key, value in given.items() if key not in ignored}
    used["callbacks"] = [one for one in callbacks if not isinstance(one, NOISE_CALLBACKS)]
    return used, [one for one in callbacks if isinstance(one, NOISE_CALLBACKS)]


def without_neutralised(trainer: dict[str, Any]) -> dict[str, Any]:
    """Leave out the callbacks that do nothing in a comparison, as they must not change a key."""
    idle = ModelCheckpoint | ModelSummary | ProgressBar
    callbacks = [one for one in trainer.get("callbacks", []) if not isinstance(one, idle)]
    return trainer | {"callbacks": callbacks}
