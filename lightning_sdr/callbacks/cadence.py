"""Which optimiser steps update the rule."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_sdr.noise.schedule import Schedule


class Cadence:
    """Counts each optimiser's steps: `global_step` sums them, and misses raw optimisers."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._batch_index = self._steps_before_batch = self.repeats = 0
        self._steps: list[int] = []
        self._batches_done: list[int] = []

    @property
    def steps(self) -> int:
        """The steps of the busiest optimiser."""
        return max(self._steps, default=0)

    @property
    def started(self) -> bool:
        return self.steps >= self._schedule.start_step

    def misses_updates(self, done: int, batches: float) -> bool:
        """Whether an epoch that ends after `done` of its batches leaves updates out."""
        return self._schedule.every_n_steps is None and done < batches

    def begin_run(self, trainer: Trainer) -> None:
        self._schedule.check_epoch(trainer.num_training_batches)
        count = len(trainer.optimizers)
        if not self._steps and count:
            # Not 0: SDR may join a run that is under way.
            self._steps = [trainer.global_step // count] * count
            self._batches_done = [0] * count

    def begin_batch(self, batch_index: int) -> None:
        self._batch_index, self._steps_before_batch = batch_index, self.steps
        if batch_index == 0:
            self._batches_done = [0] * len(self._steps)

    def count_step(self, trainer: Trainer, optimizer: int) -> bool:
        """Count a step of that optimiser, and return whether an update falls on it."""
        missing = optimizer + 1 - len(self._steps)  # Optimisers may be added during a run.
        self._steps += [0] * missing
        self._batches_done += [0] * missing
        self.repeats += self._steps[optimizer] == self.steps > self._steps_before_batch
        self._steps[optimizer] += 1
        before, batches = self._batches_done[optimizer], trainer.num_training_batches
        if self._schedule.every_n_steps is None:
            done = int(batches) if trainer.is_last_batch else self._batch_index + 1
            self._batches_done[optimizer] = done
        return self._schedule.is_due(
            self._steps[optimizer], before, self._batches_done[optimizer], batches
        )

    def state_dict(self) -> dict[str, Any]:
        counts = {"steps": list(self._steps), "batches_done": list(self._batches_done)}
        return counts | ({"repeats": self.repeats} if self.repeats else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = list(state.get("steps", ()))
        self._batches_done = list(state.get("batches_done", ()))
        self.repeats = state.get("repeats", 0)
