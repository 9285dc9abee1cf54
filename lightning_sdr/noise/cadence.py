"""When the draws begin, and on which optimiser steps the rule reacts to the gradient."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.context import Position

# Half an epoch of the paper's CIFAR runs. It stands in for the rule's own share of an epoch.
_STEPS_BETWEEN_UPDATES_IN_A_STREAM = 250


class Cadence:
    """Counts each optimiser's steps, as Lightning's `global_step` sums them and misses raw ones.

    Attributes:
        per_epoch: The updates in an epoch, unless they go by steps.
        repeats: How many steps were not the first of their batch.
    """

    def __init__(
        self,
        per_epoch: int | None = None,
        every_n_steps: int | None = None,
        start_step: int = 0,
        *,
        by_default: int | None = None,
    ) -> None:
        """`by_default` is the updates in an epoch if neither cadence is given."""
        if per_epoch is not None and every_n_steps is not None:
            raise RefusalError(
                f"Give updates_per_epoch or every_n_steps, not both; got {per_epoch} "
                f"and {every_n_steps}."
            )
        if per_epoch is not None:
            per_epoch = check_integer("updates_per_epoch", per_epoch, 1)
        self._by_default = by_default if per_epoch is None and every_n_steps is None else None
        self.per_epoch = per_epoch
        self._every = _STEPS_BETWEEN_UPDATES_IN_A_STREAM if self._by_default else 1
        if every_n_steps is not None:
            self._every = check_integer("every_n_steps", every_n_steps, 1)
        self._start_step = check_integer("start_step", start_step, 0)
        self._position, self._steps_before_batch = Position(), 0
        self._steps: list[int] = []
        self._batches_done: list[int] = []
        self.repeats = 0

    @property
    def steps(self) -> int:
        """The steps of the busiest optimiser."""
        return max(self._steps, default=0)

    @property
    def started(self) -> bool:
        return self.steps >= self._start_step

    def begin_run(self, position: Position, steps: list[int]) -> None:
        """`steps` are the trainer's counts, for a run that is under way when the noise joins it."""
        if self._by_default:
            self.per_epoch = None if math.isinf(position.per_epoch) else self._by_default
        if self.per_epoch and math.isinf(position.per_epoch):
            raise RefusalError(
                "The training data has no length, so updates_per_epoch cannot be placed; "
                "give every_n_steps instead."
            )
        if not self._steps:
            self._steps, self._batches_done = steps, [position.batch] * len(steps)
        self._position = position

    def begin_batch(self, position: Position) -> None:
        self._position, self._steps_before_batch = position, self.steps
        if position.batch == 0:
            self._batches_done = [0] * len(self._steps)

    def count_step(self, optimizer: int) -> bool:
        """Count a step of that optimiser, and return whether an update falls on it."""
        missing = optimizer + 1 - len(self._steps)  # Optimisers may be added during a run.
        self._steps += [0] * missing
        self._batches_done += [0] * missing
        self.repeats += self._steps[optimizer] == self.steps > self._steps_before_batch
        self._steps[optimizer] += 1
        if not self.per_epoch:
            return self._steps[optimizer] % self._every == 0
        before, batches = self._batches_done[optimizer], int(self._position.per_epoch)
        done = batches if self._position.is_last else self._position.batch + 1
        self._batches_done[optimizer] = done
        return done * self.per_epoch // batches > before * self.per_epoch // batches

    def state_dict(self) -> dict[str, Any]:
        counts = {"steps": list(self._steps), "batches_done": list(self._batches_done)}
        return counts | {"repeats": self.repeats}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = list(state.get("steps", ()))
        self._batches_done = list(state.get("batches_done", ()))
        self.repeats = state.get("repeats", 0)
