"""What lets a killed run continue from its last epoch as if nothing had happened."""

import math
import pickle
import random
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from typing_extensions import override

from lightning_sdr._seeding import derive_seed, seed_global_generator
from lightning_sdr.callbacks.internals import restart_training_batches
from lightning_sdr.experiments.run.inputs import Inputs, changed

Progress = Callable[[float], None]


class SameBatches(Callback):
    """Reseed the global generators before each fetch, since dropout draws from them too."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._started = False

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed = derive_seed(self._seed, "batches", trainer.current_epoch, -1)
        seed_global_generator(seed, pl_module.device, rnn_dropout=True)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # Lightning made the first iterator long before, with whatever state there was then. A
        # stream may not survive a second start, and has given up a batch already.
        if not self._started and trainer.num_training_batches != math.inf:
            restart_training_batches(trainer)
        self._started = True

    @override
    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        seed = derive_seed(self._seed, "batches", trainer.current_epoch, batch_idx)
        seed_global_generator(seed, pl_module.device)


class EpochCheckpoint(Checkpoint):
    """Save at the end of every epoch but the last, and say how far the run has come."""

    def __init__(self, path: Path, progress: Progress | None) -> None:
        self._path, self._progress = path, progress
        self._can_save = True

    def usable(self) -> Path | None:
        """Return the checkpoint to continue from, if one loads and its data is unchanged."""
        if not self._path.exists():
            return None
        try:
            saved = torch.load(self._path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged archive can raise nearly anything.
            unsafe = isinstance(error, pickle.UnpicklingError)
            cause = "holds more than tensors and plain values" if unsafe else "is damaged"
            warnings.warn(f"{self._path} {cause}, so that run starts again.", stacklevel=1)
            return None
        return None if changed(saved["callbacks"].get(Inputs.__qualname__, {})) else self._path

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, epochs = trainer.max_steps or -1, trainer.max_epochs or -1
        done = max(trainer.global_step / steps, (trainer.current_epoch + 1) / epochs, 0)
        if self._progress:
            self._progress(min(done, 1))
        if self._can_save and done < 1 and not trainer.should_stop:
            try:
                trainer.save_checkpoint(self._path, weights_only=False)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                self._can_save = False
                warnings.warn(f"A killed run will have to start again: {error}", stacklevel=1)
