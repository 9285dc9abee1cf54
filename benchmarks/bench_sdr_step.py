"""A whole Trainer step with the callback, beside the same step without it."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from benchmarks.harness import Row, ratio
from benchmarks.minilm import MiniLm, tokens
from lightning_sdr import DeltaRule, Rounding, WeightNoiseCallback
from lightning_sdr.models import LitDenseNet

# Even, and past the first steps, which look for a draw that was written back.
_WARM_UP = 8


class EveryOtherStep(WeightNoiseCallback):
    """Draws and updates on odd steps only, so that one fit interleaves both arms."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step.cadence._start_step = 0 if trainer.global_step % 2 else 2**62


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


class Timed(LightningModule):
    def __init__(self, network: nn.Module, optimizer: type[Optimizer], clock: Clock) -> None:
        super().__init__()
        self.network, self.optimizer, self.clock = network, optimizer, clock

    def training_step(self, batch: Any) -> torch.Tensor:
        if self.device.type == "cpu":
            self.started = self.clock.now()
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def backward(self, *arguments: Any, **options: Any) -> None:
        super().backward(*arguments, **options)
        if self.device.type == "cpu":
            self.clock.passes.append(self.clock.now() - self.started)

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer(self.parameters(), lr=1e-4)


def run(device: torch.device) -> Iterator[Row]:
    images = torch.randn(100, 3, 32, 32)
    task = Timed(LitDenseNet(40).network, torch.optim.SGD, Clock(device))
    noise = EveryOtherStep(DeltaRule(), every_n_steps=1)
    target = "≤ 1.01× on CPU, 1.03× on a GPU"
    yield from rows("SDR every batch, DenseNet-40, batch 100", task, images, noise, target)
    ways = {
        "SDR every batch": (DeltaRule(), 1),
        "σ updated rarely": (DeltaRule(), 1000),
        "`Rounding`": (Rounding(4, group_size=32, grid="signed"), 1),
    }
    for length in (128, 24):
        for name, (rule, every) in ways.items():
            task = Timed(MiniLm(), torch.optim.AdamW, Clock(device))
            what = f"{name}, MiniLM, batch 16 of {length} tokens"
            noise, target = EveryOtherStep(rule, every_n_steps=every), "≤ 1.05×" * (length == 128)
            yield from rows(what, task, tokens(16, length), noise, target)


def rows(
    what: str, model: Timed, inputs: torch.Tensor, noise: Callback, target: str
) -> Iterator[Row]:
    clock, device = model.clock, model.clock.device
    pairs = 200 if device.type == "cuda" else 5
    batch = (inputs.to(device), torch.randint(2, (len(inputs),), device=device))
    Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=1,
        callbacks=[noise, clock],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader([batch] * (_WARM_UP + 2 * pairs), batch_size=None))

    steps = torch.tensor(clock.ends, dtype=torch.float64).diff()[_WARM_UP - 1 :]
    plain, noisy = steps[0::2].tolist(), steps[1::2].tolist()
    yield Row(f"Trainer step with {what}", ratio(noisy, plain, 3), target)
    if clock.passes:
        # Forward and backward vary by more than SDR costs, so also compare all but them.
        rest = steps - torch.tensor(clock.passes[_WARM_UP:], dtype=torch.float64)
        added = (steps[0::2] + rest[1::2] - rest[0::2]).tolist()
        yield Row(
            "The same, with each pair's forward and backward held equal", ratio(added, plain, 3)
        )
