"""What weight noise needs to know of a running Hugging Face `Trainer`, private names included."""

import inspect
import math
import traceback
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.context import Position

SAVES_TRAINING_STATE = "_save_optimizer_and_scheduler"


def calling_trainer() -> tuple[Any, str | None]:
    """Return the Trainer and the folder that it resumes from. Callbacks are given neither."""
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = [names for names in frames if isinstance(names.get("self"), Trainer)]
    if not calls:
        raise RuntimeError("This callback must be run by a transformers.Trainer.")
    folders = (names.get("resume_from_checkpoint") for names in calls)
    return calls[0]["self"], next(filter(None, folders), None)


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


def set_optimizer_mode(trainer: Any, mode: str) -> None:
    """A schedule-free optimiser moves the weights when it switches, so that precedes a draw."""
    if callable(switch := getattr(trainer.optimizer, mode, None)):
        switch()


class Length:
    """The Trainer counts optimiser steps, each of a window of batches. An epoch's last is short."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._window, self._steps = (
            trainer.args.gradient_accumulation_steps,
            trainer.state.max_steps,
        )
        try:
            self._per_epoch: float = len(loader)
        except TypeError:
            self._per_epoch = math.inf

    def _before(self, step: int) -> tuple[int, int, int]:
        """Return the epochs, the batches of the next, and all batches that precede `step`."""
        if math.isinf(self._per_epoch):
            return 0, step * self._window, step * self._window
        epoch, steps = divmod(step, math.ceil(self._per_epoch / self._window))
        return epoch, steps * self._window, epoch * int(self._per_epoch) + steps * self._window

    def position(self, step: int, in_window: int) -> Position:
        (epoch, batch, done), total = self._before(step), self._before(self._steps)[2]
        done += in_window
        return Position(epoch, batch + in_window, self._per_epoch, done, total - done)
