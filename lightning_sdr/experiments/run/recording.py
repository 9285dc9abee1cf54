"""The callback that keeps what the report draws: curves, σ histograms, dropout probabilities."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_sdr import EvolutionalDropoutCallback, WeightNoiseCallback
from lightning_sdr._checks import check_version
from lightning_sdr.callbacks.internals import callbacks_of, metrics_of_running_loop
from lightning_sdr.experiments.metrics import names_test_data, scalars
from lightning_sdr.experiments.records import (
    HISTORY,
    HISTORY_FILE,
    LOG_SIGMA_HIGH,
    LOG_SIGMA_LOW,
    SIGMA_BINS,
    History,
)
from lightning_sdr.experiments.stored import rounded

QUANTILES = (0.05, 0.5, 0.95)
_SECONDS_BETWEEN_WRITES = 5.0
_SAMPLED_A_TENSOR = 2**16
_Kind = TypeVar("_Kind")


def _callbacks(trainer: Trainer, kind: type[_Kind]) -> list[_Kind]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, kind)]


def sigma_histogram(sigmas: list[torch.Tensor]) -> list[float]:
    """Return the share of σ in each bin. A large tensor is sampled at even steps."""
    counts = torch.zeros(SIGMA_BINS, dtype=torch.float64)
    for sigma in sigmas:
        local = sigma.to_local() if hasattr(sigma, "to_local") else sigma
        if size := local.numel():
            stride = size // _SAMPLED_A_TENSOR | 1  # Odd, so as not to stay in a few columns.
            sample = local.detach().take(torch.arange(0, size, stride, device=local.device))
            logs = sample.float().cpu().log10().nan_to_num(LOG_SIGMA_HIGH)
            logs.clamp_(LOG_SIGMA_LOW, LOG_SIGMA_HIGH)
            counts += logs.histc(SIGMA_BINS, LOG_SIGMA_LOW, LOG_SIGMA_HIGH) * (size / len(sample))
    shares: list[float] = (counts / counts.sum().clamp(min=1)).tolist()
    return shares


class Recorder(Callback):
    """Keep a fit's history, and write it to `directory` if one is given."""

    def __init__(self, directory: str | Path | None = None) -> None:
        self._path = None if directory is None else Path(directory) / HISTORY_FILE
        self.history = History(0, 0.0, 0.0, curves={}, sigma={}, probabilities={}, test={})
        self._loss_sum: torch.Tensor | float = 0.0
        self._loss_count = 0
        self._clock = self._written = time.perf_counter()

    @override
    def state_dict(self) -> dict[str, Any]:
        loss = [float(self._loss_sum), self._loss_count]
        return {"version": HISTORY.version, "history": HISTORY.contents(self.history), "loss": loss}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("The checkpoint's history", state_dict.get("version"), HISTORY.version)
        self.history = msgspec.convert(state_dict["history"], History)
        self._loss_sum, self._loss_count = state_dict["loss"]

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = time.perf_counter()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = time.perf_counter()

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.history.steps == 0:
            self._record_sigma(trainer, "start")
            self._record_noise(trainer)
            self._clock = time.perf_counter()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # Lightning has divided the loss by the length of the accumulation window.
            self._loss_sum += loss.detach().float().sum() * trainer.accumulate_grad_batches
            self._loss_count += 1
        now = time.perf_counter()
        self.history.seconds += now - self._clock
        self._clock = now
        self.history.steps += 1
        done = (batch_idx + 1) / trainer.num_training_batches
        self.history.epochs = trainer.current_epoch + (done or float(trainer.is_last_batch))
        if self.history.steps == 1:
            self._record_probabilities(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            logged = metrics_of_running_loop(trainer)
            for prefix, on_test_data in (("val", False), ("test", True)):
                named = {n: v for n, v in logged.items() if names_test_data(n) == on_test_data}
                for name, value in scalars(named, "validation").items():
                    self._add(f"{prefix}/{name}", value)
            self._record_training(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._record_training(trainer)
        logged = trainer.callback_metrics
        if not self._returns_loss and (names := {"train/loss", "train_loss"} & set(logged)):
            self._add("train/loss", float(logged[min(names)]))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._record_sigma(trainer, "end")
        self._write(trainer)

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.history.test = rounded(scalars(trainer.callback_metrics, "test"))
        self._write(trainer)

    @property
    def _returns_loss(self) -> bool:
        curve = self.history.curves.get("train/loss")
        return curve is not None and curve[-1][0] == self.history.steps

    def _add(self, name: str, *values: float, group: str = "curves") -> None:
        points = getattr(self.history, group).setdefault(name, [])
        if not points or points[-1][0] != self.history.steps:
            points.append((self.history.steps, *rounded([self.history.epochs, *values], 8)))

    def _record_training(self, trainer: Trainer) -> None:
        if self._loss_count:
            self._add("train/loss", float(self._loss_sum) / self._loss_count)
            self._loss_sum, self._loss_count = 0.0, 0
        self._record_noise(trainer)
        self._record_probabilities(trainer)
        if self._path and time.perf_counter() - self._written > _SECONDS_BETWEEN_WRITES:
            # A run that is killed, or still going, then has its latest σ to show.
            self._record_sigma(trainer, "end")
            self._write(trainer)
        self._clock = time.perf_counter()

    def _record_noise(self, trainer: Trainer) -> None:
        for index, noise in enumerate(_callbacks(trainer, WeightNoiseCallback)):
            name = "noise_to_weight" + (f"/{index + 1}" if index else "")
            if (ratio := noise.summary().get("noise_to_weight")) is not None:
                self._add(name, float(ratio))

    def _record_sigma(self, trainer: Trainer, when: str) -> None:
        callbacks = _callbacks(trainer, WeightNoiseCallback)
        if sigmas := [sigma for noise in callbacks for sigma in noise.sigma.values()]:
            self.history.sigma[when] = rounded(sigma_histogram(sigmas), 4)

    def _record_probabilities(self, trainer: Trainer) -> None:
        for callback in _callbacks(trainer, EvolutionalDropoutCallback):
            for layer, probabilities in callback.probabilities.items():
                # Times the number of units, so that 1 is uniform. `quantile` limits the size.
                ordered = probabilities.flatten().float().sort().values * probabilities.numel()
                ranks = [math.floor(share * (len(ordered) - 1) + 0.5) for share in QUANTILES]
                self._add(layer, *ordered[ranks].tolist(), group="probabilities")

    def _write(self, trainer: Trainer) -> None:
        self._written = time.perf_counter()
        if self._path and trainer.is_global_zero and self.history.steps:
            HISTORY.write(self._path, self.history)
