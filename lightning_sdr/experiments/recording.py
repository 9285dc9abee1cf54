"""The callback that keeps what the report draws: curves, σ histograms, dropout probabilities."""

import math
import time
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_sdr.callbacks.evolutional_dropout import EvolutionalDropoutCallback
from lightning_sdr.callbacks.stochastic_delta_rule import StochasticDeltaRule
from lightning_sdr.experiments.files import Json, plain, read_json, write_json
from lightning_sdr.experiments.metrics import scalars

HISTORY_FILE = "history.json"
_FORMAT, _VERSION = "lightning-sdr history", 1
# Histograms of log10 σ share these bins. The first also takes everything smaller, zero included.
LOG_SIGMA_LOW, LOG_SIGMA_HIGH, SIGMA_BINS = -12, 1, 65
QUANTILES = (0.05, 0.5, 0.95)
_SECONDS_BETWEEN_WRITES = 5.0


def read_history(path: Path) -> Json:
    return read_json(path, _FORMAT, _VERSION)


def _callbacks(trainer: Trainer, kind: type) -> list[Any]:
    return [item for item in trainer.callbacks if isinstance(item, kind)]  # type: ignore[attr-defined]


def validation_scores(trainer: Trainer) -> dict[str, float]:
    """Return what the validation that is ending logged, without training's metrics."""
    return scalars(trainer._logger_connector.metrics["callback"])


def sigma_histogram(sigmas: list[torch.Tensor]) -> list[float]:
    """Return the share of σ in each bin."""
    counts = torch.zeros(SIGMA_BINS, dtype=torch.float64)
    for sigma in sigmas:
        local = sigma.to_local() if hasattr(sigma, "to_local") else sigma
        logs = local.detach().cpu().log10().nan_to_num(LOG_SIGMA_HIGH)
        logs.clamp_(LOG_SIGMA_LOW, LOG_SIGMA_HIGH)
        counts += logs.histc(SIGMA_BINS, LOG_SIGMA_LOW, LOG_SIGMA_HIGH)
    shares: list[float] = (counts / counts.sum()).tolist()
    return shares


class Recorder(Callback):
    """Keep a fit's history, and write it to `directory` if one is given.

    Each curve is a list of [training batches done, epochs done, value].
    """

    def __init__(self, directory: str | Path | None = None) -> None:
        self._path = None if directory is None else Path(directory) / HISTORY_FILE
        self.history: Json = {
            "format": _FORMAT,
            "version": _VERSION,
            "steps": 0,
            "epochs": 0.0,
            "seconds": 0.0,
            "curves": {},
            "sigma": {},
            "probabilities": {},
            "test": {},
        }
        self._loss_sum: torch.Tensor | float = 0.0
        self._loss_count = 0
        self._clock = self._written = time.perf_counter()

    @override
    def state_dict(self) -> dict[str, Any]:
        loss = [float(self._loss_sum), self._loss_count]
        return {"version": _VERSION, "history": deepcopy(self.history), "loss": loss}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = deepcopy(state_dict["history"])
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
        if self.history["steps"] == 0:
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
        self.history["seconds"] += now - self._clock
        self._clock = now
        self.history["steps"] += 1
        done = (batch_idx + 1) / trainer.num_training_batches
        self.history["epochs"] = trainer.current_epoch + (done or float(trainer.is_last_batch))
        if self.history["steps"] == 1:
            self._record_probabilities(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            for name, value in validation_scores(trainer).items():
                self._add(f"val/{name}", value)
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
        self.history["test"] = scalars(trainer.callback_metrics)
        self._write(trainer)

    @property
    def _returns_loss(self) -> bool:
        curve = self.history["curves"].get("train/loss")
        return bool(curve) and curve[-1][0] == self.history["steps"]

    def _add(self, name: str, *values: float, group: str = "curves") -> None:
        points = self.history[group].setdefault(name, [])
        if not points or points[-1][0] != self.history["steps"]:
            points.append([self.history["steps"], *plain([self.history["epochs"], *values], 8)])

    def _record_training(self, trainer: Trainer) -> None:
        if self._loss_count:
            self._add("train/loss", float(self._loss_sum) / self._loss_count)
            self._loss_sum, self._loss_count = 0.0, 0
        self._record_noise(trainer)
        self._record_probabilities(trainer)
        if time.perf_counter() - self._written > _SECONDS_BETWEEN_WRITES:
            # A run that is killed, or still going, then has its latest σ to show.
            self._record_sigma(trainer, "end")
            self._write(trainer)
        self._clock = time.perf_counter()

    def _record_noise(self, trainer: Trainer) -> None:
        for index, rule in enumerate(_callbacks(trainer, StochasticDeltaRule)):
            if rule.sigma:
                name = "noise_to_weight" + (f"/{index + 1}" if index else "")
                self._add(name, float(rule.summary()["noise_to_weight"]))

    def _record_sigma(self, trainer: Trainer, when: str) -> None:
        rules = _callbacks(trainer, StochasticDeltaRule)
        if sigmas := [sigma for rule in rules for sigma in rule.sigma.values()]:
            self.history["sigma"][when] = plain(sigma_histogram(sigmas), 4)

    def _record_probabilities(self, trainer: Trainer) -> None:
        for callback in _callbacks(trainer, EvolutionalDropoutCallback):
            for layer, probabilities in callback.probabilities.items():
                # Times the number of units, so that 1 is uniform. `quantile` limits the size.
                ordered = probabilities.flatten().float().sort().values * probabilities.numel()
                ranks = [math.floor(share * (len(ordered) - 1) + 0.5) for share in QUANTILES]
                self._add(layer, *ordered[ranks].tolist(), group="probabilities")

    def _write(self, trainer: Trainer) -> None:
        self._written = time.perf_counter()
        if self._path and trainer.is_global_zero and self.history["steps"]:
            write_json(self._path, self.history)
