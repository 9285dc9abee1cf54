"""A whole Trainer step with the callback, beside the same step without it."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from benchmarks.harness import Row, ratio
from lightning_sdr import StochasticDeltaRule
from lightning_sdr.models import LitDenseNet

_WARM_UP = 2


class EveryOtherStep(StochasticDeltaRule):
    """Draws and updates on odd steps only, so that one fit interleaves both arms."""

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any) -> None:
        if trainer.global_step % 2:
            super().on_train_batch_start(trainer, *arguments)
        else:
            self._noisy_batch = False


class Clock(Callback):
    """Times each step from batch end to batch end, and the part from forward to backward's end."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.ends: list[float] = []
        self.passes: list[float] = []

    def now(self) -> float:
        if self.device.type != "cuda":
            return time.process_time()
        torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(self.now())


class TimedDenseNet(LitDenseNet):
    clock: Clock

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        if self.device.type == "cpu":
            self.started = self.clock.now()
        return super().training_step(batch, batch_idx)

    def backward(self, *arguments: Any, **options: Any) -> None:
        super().backward(*arguments, **options)
        if self.device.type == "cpu":
            self.clock.passes.append(self.clock.now() - self.started)


def run(device: torch.device) -> Iterator[Row]:
    pairs = 200 if device.type == "cuda" else 8
    batch = (torch.randn(100, 3, 32, 32, device=device), torch.randint(10, (100,), device=device))
    model = TimedDenseNet(40, learning_rate=0.01)
    model.clock = clock = Clock(device)
    Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=1,
        limit_val_batches=0,
        callbacks=[EveryOtherStep(every_n_steps=1), clock],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader([batch] * (_WARM_UP + 2 * pairs), batch_size=None))

    steps = torch.tensor(clock.ends, dtype=torch.float64).diff()[_WARM_UP - 1 :]
    plain, noisy = steps[0::2].tolist(), steps[1::2].tolist()
    what = "Trainer step with SDR every batch, DenseNet-40, batch 100"
    yield Row(what, ratio(noisy, plain, 3), "≤ 1.01× on CPU, 1.03× on a GPU")
    if clock.passes:
        # Forward and backward vary by more than SDR costs, so also compare all but them.
        rest = steps - torch.tensor(clock.passes[_WARM_UP:], dtype=torch.float64)
        added = (steps[0::2] + rest[1::2] - rest[0::2]).tolist()
        yield Row(
            "The same, with each pair's forward and backward held equal", ratio(added, plain, 3)
        )
