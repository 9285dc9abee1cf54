"""Keeping what a run's Trainer writes inside the run's own folder."""

import hashlib
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.callbacks.spike import SpikeDetection
from typing_extensions import override

from lightning_sdr.callbacks.internals import callbacks_of
from lightning_sdr.recipes.checkpoints import AtomicCheckpointIO


class _ConfinedIO(AtomicCheckpointIO):
    """Gives each checkpoint that is meant for another place a stand-in inside `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder.resolve()

    def _inside(self, path: str | Path) -> Path:
        if "://" not in str(path) and Path(path).resolve().is_relative_to(self._folder):
            return Path(path)
        return self._folder / f"{hashlib.sha256(str(path).encode()).hexdigest()[:16]}.ckpt"

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        # A factory's hyperparameters may be any objects, and no resume needs them.
        kept = {key: part for key, part in checkpoint.items() if "hyper_parameters" not in key}
        super().save_checkpoint(kept, self._inside(path))

    @override
    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        stand_in = self._inside(path)
        return super().load_checkpoint(stand_in if stand_in.exists() else path, *args, **kwargs)

    @override
    def remove_checkpoint(self, path: str | Path) -> None:
        self._inside(path).unlink(missing_ok=True)


class Confinement(Callback):
    """Acts in `setup`, when the callbacks from the module's `configure_callbacks` are there too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.strategy.checkpoint_io = _ConfinedIO(self._folder)
        for callback in callbacks_of(trainer):
            if isinstance(callback, ModelCheckpoint):
                # It stays, since a module may look for it, but nobody would read its files.
                callback.dirpath = str(self._folder / "checkpoints")
                callback.save_top_k, callback.save_last = 0, False
            elif isinstance(callback, SpikeDetection):
                callback.exclude_batches_path = self._folder / "skip_batches.json"
