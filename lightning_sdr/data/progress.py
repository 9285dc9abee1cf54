"""Where a run is and what its seed was: all that an exact resume of its randomness needs."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_sdr._seeding import run_seed

_FORMAT_VERSION = 1


def batches_done(trainer: Trainer) -> int:
    """Count the run's finished training batches: one number for an (epoch, batch) pair."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.completed


def batches_done_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed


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
        if state["version"] > _FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint's seed has format version {state['version']}, newer than "
                f"{_FORMAT_VERSION}; upgrade lightning-sdr."
            )
        self.value = state["seed"]
