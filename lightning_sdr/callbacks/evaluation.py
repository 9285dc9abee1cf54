"""Holds the weights that will ship while an evaluation's batches run."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_sdr.callbacks import internals
from lightning_sdr.callbacks.base import PortableCallback
from lightning_sdr.noise.step import Step


class DeployedEvaluation(PortableCallback):
    """Stands first among the callbacks for one validation, test or prediction.

    It begins with the first batch, after a weight average or an optimiser has swapped in its own
    weights, and ends before they swap back and before a checkpoint is saved.
    """

    def __init__(self, trainer: Trainer, step: Step) -> None:
        self._step = step
        self._holding: ExitStack | None = None
        internals.set_callbacks(trainer, [self, *internals.callbacks_of(trainer)])

    def _hold(self, *_: Any, **__: Any) -> None:
        if self._holding is None:
            self._holding = ExitStack()
            self._holding.enter_context(self._step.holding(None))

    def _release(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.remove_callback(trainer, self)
        if self._holding is not None:
            self._holding.close()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _hold
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_exception = _release
