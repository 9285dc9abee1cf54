"""Where a fit is and how much of it is left, from counters that a checkpoint holds."""

import math
from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_sdr.callbacks.internals import batches_done
from lightning_sdr.noise.context import RunLength


@dataclass(frozen=True)
class Position:
    """Counted at the start of a batch. `per_epoch` and `left` are infinite where unknown."""

    epochs: float
    per_epoch: float
    done: float
    left: float

    @classmethod
    def of(cls, trainer: Trainer, batch_index: int) -> "Position":
        per_epoch, epoch = max(1, trainer.num_training_batches), trainer.current_epoch
        done = batches_done(trainer) if math.isinf(per_epoch) else epoch * per_epoch + batch_index
        left = _batches_to_max_steps(trainer, batch_index, done)
        if trainer.max_epochs is not None and trainer.max_epochs > 0:
            left = min(left, trainer.max_epochs * per_epoch - done)
        return cls(epoch + batch_index / per_epoch, per_epoch, done, left)

    @property
    def total(self) -> float:
        return self.done + self.left

    @property
    def progress(self) -> float | None:
        return None if math.isinf(self.left) else self.done / max(1, self.total)


def _batches_to_max_steps(trainer: Trainer, batch_index: int, done: float) -> float:
    if trainer.max_steps < 0:
        return math.inf
    steps = trainer.max_steps - trainer.global_step
    if trainer.lightning_module.automatic_optimization:
        window = trainer.accumulate_grad_batches
        return steps * window - batch_index % window
    # Manual optimisation steps any number of times a batch, so go by its pace so far.
    return math.ceil(steps * done / trainer.global_step) if trainer.global_step else steps


def run_length(trainer: Trainer, position: Position) -> RunLength:
    sized, ends = math.isfinite(position.per_epoch), math.isfinite(position.left)
    most_epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
    return RunLength(
        batches=int(position.total) if ends else None,
        epochs=position.total / position.per_epoch if sized and ends else most_epochs,
        batches_per_epoch=int(position.per_epoch) if sized else None,
    )
