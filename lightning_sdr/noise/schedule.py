"""When the draws begin, and on which optimiser steps the rule reacts to the gradient."""

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError


class Schedule:
    def __init__(
        self,
        updates_per_epoch: int | None,
        every_n_steps: int | None,
        start_step: int,
        default_per_epoch: int | None,
    ) -> None:
        if updates_per_epoch is not None and every_n_steps is not None:
            raise RefusalError(
                f"Give updates_per_epoch or every_n_steps, not both; got {updates_per_epoch} "
                f"and {every_n_steps}."
            )
        per_epoch = default_per_epoch if updates_per_epoch is None else updates_per_epoch
        if per_epoch is None and every_n_steps is None:
            every_n_steps = 1
        self._per_epoch = (
            1 if per_epoch is None else check_integer("updates_per_epoch", per_epoch, 1)
        )
        if every_n_steps is not None:
            every_n_steps = check_integer("every_n_steps", every_n_steps, 1)
        self.every_n_steps = every_n_steps
        self.start_step = check_integer("start_step", start_step, 0)

    def check_epoch(self, batches: float) -> None:
        if self.every_n_steps is None and batches == float("inf"):
            raise RefusalError(
                "The training data has no length, so updates_per_epoch cannot be placed; "
                "give every_n_steps instead."
            )

    def is_due(self, step: int, before: float, done: float, batches: float) -> bool:
        """Judge the `step`-th step, which takes its epoch from `before` to `done` of `batches`."""
        if self.every_n_steps is not None:
            return step % self.every_n_steps == 0
        return done * self._per_epoch // batches > before * self._per_epoch // batches
