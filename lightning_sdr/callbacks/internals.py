"""Every name that Lightning keeps private or leaves out of its reference, in one place."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters_context
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from torch import Tensor
from torch.optim import Optimizer

from lightning_sdr import _patches
from lightning_sdr._versions import is_older
from lightning_sdr.noise.context import Position

# A classmethod that refuses a call on an instance, as Lightning's `load_from_checkpoint` does.
only_on_the_class = _restricted_classmethod


def callbacks_of(trainer: Trainer) -> list[Callback]:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return callbacks


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def remove_callback(trainer: Trainer, callback: Callback) -> None:
    # A new list, as the Trainer may be looping over the old one.
    set_callbacks(trainer, [other for other in callbacks_of(trainer) if other is not callback])


def batches_done(trainer: Trainer) -> int:
    """Count the run's finished training batches: one number for an (epoch, batch) pair."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.completed


def batches_done_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed


def batches_begun_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def is_resuming(trainer: Trainer) -> bool:
    return bool(trainer.fit_loop.restarting)


def count_saved_batch(trainer: Trainer) -> None:
    """Make a resume go on after the checkpoint's last batch. Call it while that is loaded.

    Lightning 2.4 would repeat the batch if the checkpoint was saved in `on_train_batch_end`.
    """
    if is_older("lightning", "2.5"):
        loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
        progress = loops.get("fit_loop", {}).get("epoch_loop.batch_progress")
        if progress and progress["total"]["completed"] < progress["total"]["processed"]:
            for counts in (progress["total"], progress["current"]):
                counts["completed"] = counts["processed"]
            # Until validation has run, it would not see that the epoch is over.
            trainer.fit_loop.epoch_loop.val_loop._has_run = progress["is_last_batch"]


def restart_training_batches(trainer: Trainer) -> None:
    """Make a new iterator for the coming epoch, unless Lightning is about to."""
    loop = trainer.fit_loop
    # Releases without `is_resuming` also start the first epoch after a resume afresh.
    resuming = loop.epoch_loop.restarting or getattr(loop, "is_resuming", False)
    if trainer.current_epoch == 0 or resuming:
        iter(loop._data_fetcher or ())


def skips_backward(trainer: Trainer) -> bool:
    """True in SWA's last epoch, which only measures BatchNorm's statistics."""
    return trainer.fit_loop._skip_backward


def optimizer_wrappers(trainer: Trainer) -> list[Optimizer]:
    """Return what a module's `self.optimizers()` hands out. Each subclasses its optimiser."""
    return trainer.strategy._lightning_optimizers  # type: ignore[return-value]


def does_nothing(closure: object) -> bool:
    """Whether this is the closure that Lightning makes up for a plain `optimizer.step()`."""
    inner = getattr(closure, "args", ())[-1:]
    return [getattr(function, "__name__", "") for function in inner] == ["do_nothing_closure"]


def scale_left_in_gradients(trainer: Trainer, optimizer: Optimizer) -> float | Tensor:
    """Lightning leaves a fused optimiser's gradients scaled. `get_scale` would wait for a GPU."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not getattr(optimizer, "_step_supports_amp_scaling", False):
        return 1.0
    scale: Tensor | None = scaler._get_scale_async()
    return 1.0 if scale is None else scale


def logger_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_logging_step(trainer: Trainer) -> bool:
    due = trainer._logger_connector.should_update_logs
    return due and not trainer.fit_loop._should_accumulate()


def metrics_of_running_loop(trainer: Trainer) -> Mapping[str, Any]:
    """Return what the running loop has logged, without the other loops' metrics."""
    return trainer._logger_connector.metrics["callback"]


def saving_hyperparameters(values: dict[str, Any]) -> AbstractContextManager[None]:
    """Make `save_hyperparameters` store `values`, as it does under LightningCLI."""
    return _given_hyperparameters_context(values, "lightning.pytorch.cli.instantiate_module")


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    data: LightningDataModule | None = trainer.datamodule  # type: ignore[attr-defined]
    return data


def is_dry_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_overfitting(trainer: Trainer) -> bool:
    return bool(trainer.overfit_batches)  # type: ignore[attr-defined]


def skip_this_save(saver: ModelCheckpoint, trainer: Trainer) -> None:
    """It skips a step that it believes saved, and has no public switch."""
    saver._last_global_step_saved = trainer.global_step


def trainer_of(module: LightningModule) -> Trainer | None:
    """Unlike `module.trainer`, this does not raise if there is none."""
    return module._trainer


def checkpoint_maker(trainer: Trainer) -> tuple[object, str]:
    """Return the object and the name of the method that gathers every checkpoint."""
    return trainer._checkpoint_connector, "dump_checkpoint"


def show_checkpoint(trainer: Trainer, read: Callable[[dict[str, Any]], None]) -> None:
    """Lightning 2.4 restores callbacks only for a fit. Call this in `setup` to see a checkpoint."""
    if trainer.state.fn == "fit" or not is_older("lightning", "2.5"):
        return
    connector = trainer._checkpoint_connector

    def restore(restore_datamodule: Callable[[], None]) -> None:
        restore_datamodule()
        once.close()
        if "callbacks" in connector._loaded_checkpoint:
            read(connector._loaded_checkpoint)

    _patches.wrap(once := ExitStack(), connector, "restore_datamodule", restore)


def swap_in_average(averaging: Callback, module: LightningModule) -> None:
    """Exchange the weights of a `WeightAveraging` and of the module."""
    averaging._swap_models(module)  # type: ignore[attr-defined]


def load_average(averaging: Callback, state: Mapping[str, Tensor]) -> None:
    averaging._average_model.module.load_state_dict(state)  # type: ignore[attr-defined]


def position_of(trainer: Trainer, batch_index: int) -> Position:
    """Say where a fit is and how much of it is left, from counters that a checkpoint holds."""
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
