"""Callbacks that stop a run early: for a mistake in the question, or because it diverged."""

import inspect
from collections.abc import Iterable
from contextlib import suppress

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.callbacks.internals import callbacks_of, datamodule_of, metrics_of_running_loop
from lightning_sdr.experiments.metrics import require, scalars
from lightning_sdr.experiments.options import Settings

_LIBRARIES = ("lightning.", "lightning_sdr.", "torch.")
_LARGEST_WEIGHT = 1e19  # The product of two larger ones overflows float32.


def has_test(trainer: Trainer) -> bool:
    model, data = trainer.lightning_module, datamodule_of(trainer)
    loads = any(is_overridden("test_dataloader", source) for source in (model, data))
    wanted = trainer.limit_test_batches != 0 and getattr(data, "has_test_set", True)
    return loads and wanted and is_overridden("test_step", model)


def _mentions(owners: Iterable[object], word: str, hook: str = "") -> bool:
    """Say whether `word` is in the text of the user's own methods whose names contain `hook`."""
    kinds = (kind for owner in owners for kind in type(owner).__mro__)
    for kind in (k for k in kinds if not k.__module__.startswith(_LIBRARIES)):
        for name, method in vars(kind).items():
            with suppress(OSError):  # What was typed at a prompt has no text.
                if (
                    hook in name
                    and inspect.isfunction(method)
                    and word in inspect.getsource(method)
                ):
                    return True
    return False


class EarlyChecks(Callback):
    """Refuse what cannot be scored, in Lightning's sanity check if there is one."""

    def __init__(self, settings: Settings) -> None:
        self._metric, self._needs_validation = settings.metric, settings.needs_validation
        self.has_validation = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        empty = trainer.val_dataloaders is not None and not any(trainer.num_val_batches)
        self.has_validation = trainer.enable_validation and not empty
        if self._needs_validation and not self.has_validation:
            raise RefusalError(
                "grid, titrate, early_stopping and validation_only need validation data, and "
                "there is none; give the data a validation split and the model a validation_step."
            )
        if not (self.has_validation or has_test(trainer)):
            raise RefusalError(
                "There is nothing to score on; give the model a validation_step or a test_step, "
                "and the data a loader for it."
            )

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = scalars(metrics_of_running_loop(trainer), "validation")
        if self._metric in logged:
            return
        owners = [pl_module, *callbacks_of(trainer)]
        # Some modules log nothing in the sanity check, and some metrics only on test data.
        if trainer.sanity_checking and _mentions(owners, "sanity_checking"):
            return
        optional = has_test(trainer) and not self._needs_validation
        if not (optional and _mentions(owners, self._metric, "test")):
            require(self._metric, logged, "validation")


def _count_extremes(module: LightningModule) -> torch.Tensor:
    """Count the trained weights that are NaN, and those that are too large."""
    counts = torch.zeros(2, dtype=torch.int64)
    for weight in module.parameters():
        if weight.requires_grad and not is_lazy(weight):
            size = weight.detach().abs()
            counts += torch.stack([size.isnan().sum(), (size >= _LARGEST_WEIGHT).sum()]).cpu()
    return counts


class _DivergedError(Exception):
    pass


class DivergenceWatch(Callback):
    """Weights that were infinite before an epoch are a mask, so only new ones count."""

    def __init__(self) -> None:
        self._loss = torch.zeros(())
        self._extremes: torch.Tensor | None = None

    def _has_new_extremes(self, module: LightningModule) -> bool:
        return self._extremes is not None and bool((_count_extremes(module) > self._extremes).any())

    def sees_divergence(self, module: LightningModule) -> bool:
        return not self._loss.isfinite().all() or self._has_new_extremes(module)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._extremes = _count_extremes(pl_module)

    @override
    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        self._loss = loss.detach()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_end(trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_new_extremes(pl_module):
            raise _DivergedError
