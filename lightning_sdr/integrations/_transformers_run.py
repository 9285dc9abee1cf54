"""What weight noise needs to know of a running Hugging Face `Trainer`, private names included."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from lightning_sdr._errors import RefusalError
from lightning_sdr.callbacks.position import Position
from lightning_sdr.noise.context import RunLength

SAVES_TRAINING_STATE = "_save_optimizer_and_scheduler"


def _callers() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(frame.f_locals.get("self"), Trainer):
            yield frame.f_locals


def calling_trainer() -> Any:
    """Callbacks are not given their Trainer, and none of their events follows an exception."""
    for names in _callers():
        return names["self"]
    raise RuntimeError("This callback must be run by a transformers.Trainer.")


def resumed_folder() -> str | None:
    found = (names.get("resume_from_checkpoint") for names in _callers())
    return next(filter(None, found), None)


def check_supported(trainer: Any) -> None:
    optimizer = str(trainer.args.optim).lower()
    refused = {
        "DeepSpeed, as it steps inside the backward pass": trainer.is_deepspeed_enabled,
        "FSDP in this Trainer": trainer.is_fsdp_enabled,
        "tensor parallelism, as copies of a weight would drift apart": (
            (getattr(trainer.model, "tp_size", None) or 1) > 1
        ),
        f"{optimizer}, as it steps inside the backward pass": (
            "lomo" in optimizer or "layerwise" in optimizer
        ),
    }
    for what, in_use in refused.items():
        if in_use:
            raise RefusalError(
                f"Weight noise cannot train with {what}; use one device or DDP, and an optimiser "
                "that steps after backward."
            )


def loss_scale(trainer: Any) -> float | Tensor:
    scaler = trainer.accelerator.scaler
    return 1.0 if scaler is None else scaler.scale(torch.ones((), device=trainer.args.device))


class Length:
    """The Trainer counts optimiser steps, each of a window of batches."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._window = trainer.args.gradient_accumulation_steps
        self.steps = trainer.state.max_steps
        try:
            self.steps_per_epoch: float = math.ceil(len(loader) / self._window)
        except TypeError:
            self.steps_per_epoch = math.inf

    def position(self, step: int, batch_in_window: int) -> Position:
        per_epoch, done = self.steps_per_epoch * self._window, step * self._window + batch_in_window
        return Position(done / per_epoch, per_epoch, done, self.steps * self._window - done)

    def as_rules_see_it(self) -> RunLength:
        batches = self.steps * self._window
        if math.isinf(self.steps_per_epoch):
            return RunLength(batches)
        per_epoch = int(self.steps_per_epoch) * self._window
        return RunLength(batches, batches / per_epoch, per_epoch)
