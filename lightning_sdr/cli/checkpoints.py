"""When the command line saves checkpoints, and which ones it will load."""

import pickle
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from typing_extensions import override

from lightning_sdr.recipes import ConfigError

_SECONDS_BETWEEN_SAVES = 600.0
# Ranks must agree on the time, and that costs a collective.
_STEPS_BETWEEN_CLOCK_READS = 50


class LastCheckpoint(Checkpoint):
    """Keeps one file up to date: after each epoch, and every ten minutes of a long one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved_at = time.monotonic()

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step % _STEPS_BETWEEN_CLOCK_READS or _inside_window(trainer):
            return
        # A resume from an epoch's last batch would skip that epoch's validation.
        due = not trainer.is_last_batch and (
            time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES
        )
        if trainer.strategy.broadcast(due):
            self._save(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Other callbacks finish the weights in this hook, as weight averaging does.
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if not (_inside_window(trainer) or trainer.fast_dev_run):  # type: ignore[attr-defined]
            trainer.save_checkpoint(trainer.strategy.broadcast(self.path), weights_only=False)
            self._saved_at = time.monotonic()


class WholeWindows(Callback):
    """Holds back a user's `ModelCheckpoint` while gradients accumulate, as those are not saved."""

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if _inside_window(trainer):
            for callback in trainer.checkpoint_callbacks:
                if isinstance(callback, ModelCheckpoint):
                    # It skips a step that it believes saved, and has no public switch.
                    callback._last_global_step_saved = trainer.global_step


def _inside_window(trainer: Trainer) -> bool:
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    last = trainer.is_last_batch or done == trainer.num_training_batches
    return done % trainer.accumulate_grad_batches != 0 and not last


def check_checkpoint(path: str, trainer: Trainer, *, resuming: bool) -> None:
    """Refuse a file that is no checkpoint, and a resume that would silently drop its sigma."""
    if "://" in path or Path(path).is_dir():
        return  # Remote and sharded checkpoints are the strategy's to read.
    if not Path(path).is_file():
        raise ConfigError(f"--ckpt_path {path} does not exist.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ConfigError(
            f"{path} holds objects other than tensors and plain values, which are unsafe to load."
        ) from None
    except (RuntimeError, OSError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ConfigError(f"{path} is not a Lightning checkpoint, or was cut short.")
    if not resuming:
        return
    if "optimizer_states" not in checkpoint:
        raise ConfigError(f"{path} holds weights only, so training cannot resume from it.")
    claimed = {callback.state_key for callback in trainer.callbacks}  # type: ignore[attr-defined]
    for key, state in checkpoint.get("callbacks", {}).items():
        if key.startswith("StochasticDeltaRule") and state.get("sigma") and key not in claimed:
            raise ConfigError(
                f"{path} holds the sigma of {key}, which this config lacks; "
                "resume with the run's own config.yaml."
            )
