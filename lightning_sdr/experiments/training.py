"""Training one run to its stored weights, in a way that survives a kill."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning_sdr._seeding import derive_seed
from lightning_sdr.experiments.confinement import Confinement
from lightning_sdr.experiments.dropout_switch import DropoutOff
from lightning_sdr.experiments.files import Json
from lightning_sdr.experiments.metrics import merit, require
from lightning_sdr.experiments.recording import Recorder, validation_scores
from lightning_sdr.experiments.runs import Run, Store, is_ours, trainer_options
from lightning_sdr.recipes import build
from lightning_sdr.recipes.checkpoints import replacing

ALWAYS_MONITORED = (("loss", "min"), ("accuracy", "max"))
WEIGHTS_FILE = "weights.pt"
SECONDS_BETWEEN_CHECKPOINTS = 20.0
_LARGEST_WEIGHT = 1e19  # The product of two larger ones overflows float32.


@dataclass(frozen=True)
class Needs:
    """What the comparison will ask of a run, checked before much time is spent on it."""

    metric: str
    mode: str
    validation: bool
    test: bool


def _weights(module: LightningModule) -> dict[str, Any]:
    return {
        name: value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
        for name, value in module.state_dict().items()
    }


def _has_finite_weights(module: LightningModule) -> bool:
    weights = (weight for weight in module.parameters() if not is_lazy(weight))
    return all(weight.abs().lt(_LARGEST_WEIGHT).all() for weight in weights)


class _DivergedError(Exception):
    pass


class _Watch(Callback):
    """Keep the weights that validated best, and stop a run whose weights are no longer numbers."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._monitors = [*ALWAYS_MONITORED, (needs.metric, needs.mode)]
        self.best: dict[str, Json] = {}
        self._loss = torch.zeros(())

    def sees_divergence(self, module: LightningModule) -> bool:
        return not (self._loss.isfinite().all() and _has_finite_weights(module))

    @override
    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        self._loss = loss.detach()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        empty = trainer.val_dataloaders is not None and not any(trainer.num_val_batches)
        if self._needs.validation and (empty or not trainer.enable_validation):
            raise ValueError(
                "grid, titrate, early_stopping and validation_only need validation data, and "
                "there is none; give the data a validation split and the model a validation_step."
            )

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_end(trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _has_finite_weights(pl_module):
            raise _DivergedError

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores, weights = validation_scores(trainer), None
        require(self._needs.metric, scores, "validation")
        for metric, mode in self._monitors:
            name, value = f"{mode} {metric}", merit(scores.get(metric), mode)
            if value > self.best.get(name, {"merit": float("-inf")})["merit"]:
                weights = weights or _weights(pl_module)
                self.best[name] = {"merit": value, "weights": weights}


class _SameBatches(Callback):
    """Reseed the global generator before each fetch, since dropout draws from it too."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._started = False

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reseed(trainer.current_epoch, -1)
        if not self._started:
            # Lightning made the first iterator long before, with whatever state there was then.
            iter(trainer.fit_loop._data_fetcher or ())
            self._started = True

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._reseed(trainer.current_epoch, batch_idx)

    def _reseed(self, epoch: int, batch: int) -> None:
        torch.default_generator.manual_seed(derive_seed(self._seed, "batches", epoch, batch))


class _Resumable(Checkpoint):
    """Save at an epoch's end now and then, and say how far the run has come."""

    def __init__(self, path: Path, advance: Callable[[float], None] | None) -> None:
        self._path, self._advance = path, advance
        self._saved = time.monotonic()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, epochs = trainer.max_steps, trainer.max_epochs or -1
        done = max(trainer.global_step / steps, (trainer.current_epoch + 1) / epochs, 0)
        if self._advance:
            self._advance(min(done, 1))
        due = time.monotonic() - self._saved >= SECONDS_BETWEEN_CHECKPOINTS
        if due and done < 1 and not trainer.should_stop:
            trainer.save_checkpoint(self._path, weights_only=False)
            self._saved = time.monotonic()


def _can_test(model: LightningModule, data: Any) -> bool:
    loads = any(is_overridden("test_dataloader", source) for source in (model, data))
    return loads and is_overridden("test_step", model)


def train(
    run: Run,
    store: Store,
    needs: Needs,
    devices: int | list[int] = 1,
    advance: Callable[[float], None] | None = None,
) -> None:
    """Train `run`, or continue it, and store its weights and history. Test data is not read."""
    folder = store.folder(run)
    checkpoint = folder / "last.ckpt"
    recorder, watch = Recorder(), _Watch(needs)
    callbacks: list[Callback] = [recorder, watch, _Resumable(checkpoint, advance)]
    callbacks.append(Confinement(folder))
    if run.dropout_off:
        callbacks.append(DropoutOff())
    if not is_ours(run.config["data"]):
        callbacks.append(_SameBatches(run.seed))
    built = build(
        run.config, seed=run.seed, callbacks=callbacks, **trainer_options(folder, devices)
    )
    if needs.test and not _can_test(built.model, built.data):
        raise ValueError(
            "The model has no test_step or the data no test_dataloader; add them, or compare "
            "on validation data with --validation_only."
        )
    diverged = False
    try:
        resume = checkpoint if checkpoint.exists() else None
        built.trainer.fit(built.model, datamodule=built.data, ckpt_path=resume, weights_only=True)
    except Exception:
        # A model may trip over its own NaN before the watch next looks.
        if not watch.sees_divergence(built.model):
            raise
        diverged = True
    weights = {name: best["weights"] for name, best in watch.best.items()}
    with replacing(folder / WEIGHTS_FILE) as stream:
        torch.save(weights if diverged else weights | {"last": _weights(built.model)}, stream)
    device = built.trainer.strategy.root_device.type
    record = {"diverged": diverged, "device": device, "monitor": [needs.metric, needs.mode]}
    store.save(run, record | {"history": recorder.history})
    checkpoint.unlink(missing_ok=True)
