"""A run's seed: with the Trainer's counters, all that an exact resume of its randomness needs."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_sdr._checks import check_version
from lightning_sdr._seeding import run_seed

_FORMAT_VERSION = 1


class SavedSeed:
    """The run's seed, equal on all processes and after a restart even if nobody set one."""

    def __init__(self) -> None:
        self.value = run_seed()

    def start_run(self, trainer: Trainer | None) -> None:
        """Call from `setup`, which comes before a checkpoint's seed is loaded."""
        self.value = run_seed() if trainer is None else trainer.strategy.broadcast(run_seed())

    def state_dict(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, "seed": self.value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("The checkpoint's seed", state.get("version"), _FORMAT_VERSION)
        self.value = state["seed"]
