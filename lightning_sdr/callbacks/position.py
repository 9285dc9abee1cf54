"""Where a fit is and how much of it is left, from counters that a checkpoint holds."""

import math

from lightning.pytorch import Trainer

from lightning_sdr.callbacks.internals import batches_done
from lightning_sdr.noise.context import Position


def position_of(trainer: Trainer, batch_index: int) -> Position:
    per_epoch, epoch = max(1, trainer.num_training_batches), trainer.current_epoch
    done = batches_done(trainer) if math.isinf(per_epoch) else epoch * per_epoch + batch_index
    left = _batches_to_max_steps(trainer, batch_index, done)
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        left = min(left, trainer.max_epochs * per_epoch - done)
    return Position(epoch, batch_index, per_epoch, done, left, trainer.is_last_batch)


def _batches_to_max_steps(trainer: Trainer, batch_index: int, done: float) -> float:
    if trainer.max_steps < 0:
        return math.inf
    steps = trainer.max_steps - trainer.global_step
    if trainer.lightning_module.automatic_optimization:
        window = trainer.accumulate_grad_batches
        return steps * window - batch_index % window
    # Manual optimisation steps any number of times a batch, so go by its pace so far.
    return math.ceil(steps * done / trainer.global_step) if trainer.global_step else steps
