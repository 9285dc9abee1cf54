"""When the command line saves checkpoints."""

import signal
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from typing_extensions import override

from lightning_sdr.callbacks.internals import (
    batches_begun_in_epoch,
    count_saved_batch,
    is_dry_run,
    skip_this_save,
)
from lightning_sdr.cli.failures import Terminated, set_handler

_SECONDS_BETWEEN_SAVES = 600.0
# Ranks must agree on the time, and that costs a collective.
_STEPS_BETWEEN_CLOCK_READS = 50


class LastCheckpoint(Checkpoint):
    """Keeps one file up to date: after each epoch, every ten minutes, and before SIGTERM's exit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved_at = time.monotonic()
        self._signalled = False
        self._stopping = False

    @override
    def on_load_checkpoint(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        count_saved_batch(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's own handler stops where no resume is exact, and saves nothing.
        set_handler(signal.SIGTERM, self._note_sigterm)

    def _note_sigterm(self, *_: object) -> None:
        self._signalled = True
        if hasattr(signal, "SIGCHLD"):
            # A scheduler signals a loader's workers too, and torch raises as soon as one ends.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _any_rank_signalled(self, trainer: Trainer) -> bool:
        return trainer.strategy.reduce_boolean_decision(self._signalled, all=False)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # A resume from an epoch's last batch would skip that epoch's validation.
        if trainer.is_last_batch or _inside_window(trainer):
            return
        if self._any_rank_signalled(trainer):
            self._save(trainer)
            raise Terminated
        if trainer.global_step % _STEPS_BETWEEN_CLOCK_READS == 0:
            due = time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES
            if trainer.strategy.broadcast(due):
                self._save(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._stopping = self._any_rank_signalled(trainer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stopping:  # Only now has the last epoch been logged.
            raise Terminated

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Other callbacks finish the weights in this hook, as weight averaging does.
        self._save(trainer)
        if self._any_rank_signalled(trainer):
            raise Terminated

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._signalled and isinstance(exception, RuntimeError):
            exception.__cause__ = Terminated()  # A worker or another rank ended first.

    def _save(self, trainer: Trainer) -> None:
        if not (_inside_window(trainer) or is_dry_run(trainer)):
            trainer.save_checkpoint(trainer.strategy.broadcast(self.path), weights_only=False)
            self._saved_at = time.monotonic()


class WholeWindows(Callback):
    """Holds back a user's `ModelCheckpoint` while gradients accumulate, as those are not saved."""

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if _inside_window(trainer):
            for callback in trainer.checkpoint_callbacks:
                if isinstance(callback, ModelCheckpoint):
                    skip_this_save(callback, trainer)


def _inside_window(trainer: Trainer) -> bool:
    done = batches_begun_in_epoch(trainer)
    last = trainer.is_last_batch or done == trainer.num_training_batches
    return done % trainer.accumulate_grad_batches != 0 and not last
