"""Training one run to its weights, or continuing it. Test data is not read."""

import io
import math
import pickle
import random
import signal
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng
from typing_extensions import override

from lightning_sdr._archives import check_intact
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed, seed_global_generator
from lightning_sdr.callbacks.internals import metrics_of_running_loop, restart_training_batches
from lightning_sdr.experiments.metrics import merit, scalars
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.records import FinishedRun
from lightning_sdr.experiments.run.guards import DivergenceWatch, EarlyChecks, has_test
from lightning_sdr.experiments.run.recording import Recorder
from lightning_sdr.experiments.run.scoring import StateDict, best_weights
from lightning_sdr.experiments.run.session import Session
from lightning_sdr.experiments.run_spec import RunSpec, digest
from lightning_sdr.recipes.building import refusing_bad_settings
from lightning_sdr.recipes.checkpoints import safe_loading

Progress = Callable[[float], None]
# By name: "last", and the best by a metric. None for those that a run diverged too early to have.
Weights = dict[str, StateDict | None]


def load_intact(path: Path) -> dict[str, Any]:
    """Return what was saved at `path`, or nothing if it is absent or has to be made again."""
    if not path.exists():
        return {}
    try:
        check_intact(path)
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        return saved
    except Exception as error:  # A damaged archive can raise nearly anything.
        unsafe = isinstance(error, pickle.UnpicklingError)
        cause = "holds more than tensors and plain values" if unsafe else "is damaged"
        warnings.warn(f"{path} {cause}, so that run starts again.", stacklevel=1)
        return {}


class SameBatches(Callback):
    """Reseed the global generators before each fetch, since dropout draws from them too."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._started = False

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed = derive_seed(self._seed, "batches", trainer.current_epoch, -1)
        seed_global_generator(seed, pl_module.device, rnn_dropout=True)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # Lightning made the first iterator long before, with whatever state there was then. A
        # stream may not survive a second start, and has given up a batch already.
        if not self._started and trainer.num_training_batches != math.inf:
            restart_training_batches(trainer)
        self._started = True

    @override
    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        seed = derive_seed(self._seed, "batches", trainer.current_epoch, batch_idx)
        seed_global_generator(seed, pl_module.device)


class EpochCheckpoint(Checkpoint):
    """Save at the end of every epoch but the last, and say how far the run has come."""

    def __init__(self, path: Path, progress: Progress | None) -> None:
        self._path, self._progress = path, progress
        self._can_save = True

    def usable(self) -> Path | None:
        """Return the checkpoint to continue from, if one loads."""
        return self._path if load_intact(self._path) else None

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, epochs = trainer.max_steps or -1, trainer.max_epochs or -1
        done = max(trainer.global_step / steps, (trainer.current_epoch + 1) / epochs, 0)
        if self._progress:
            self._progress(min(done, 1))
        if self._can_save and done < 1 and not trainer.should_stop:
            try:
                trainer.save_checkpoint(self._path, weights_only=False)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                self._can_save = False
                warnings.warn(f"A killed run will have to start again: {error}", stacklevel=1)


def _copy_weights(module: LightningModule) -> StateDict:
    """Copy the state to the CPU, with tied tensors still tied, so that they are stored once."""
    torch.save(module.state_dict(), buffer := io.BytesIO())
    buffer.seek(0)
    state: StateDict = torch.load(buffer, map_location="cpu", weights_only=False)  # Our own bytes.
    return state


class _BestWeights(Callback):
    """Keep the weights that validated best."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._merit = float("-inf")
        self._validated: StateDict | None = None
        self.weights: StateDict | None = None

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"merit": self._merit, "weights": self.weights}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._merit, self.weights = state_dict["merit"], state_dict["weights"]

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        # Now, and not at the end, since weight averaging swaps its own in only for the batches.
        if self._validated is None and not trainer.sanity_checking:
            self._validated = _copy_weights(pl_module)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = scalars(metrics_of_running_loop(trainer), "validation").get(self._settings.metric)
        if self._validated and merit(score, self._settings.mode) > self._merit:
            self._merit, self.weights = merit(score, self._settings.mode), self._validated
        self._validated = None


def train(
    run: RunSpec,
    settings: Settings,
    scratch: Path,
    gpu: int | None,
    progress: Progress | None,
) -> tuple[FinishedRun, Weights, Session]:
    """Train `run`, or continue it."""
    start = time.monotonic()
    recorder, divergence = Recorder(), DivergenceWatch()
    checks, best = EarlyChecks(settings), _BestWeights(settings)
    # A checkpoint that did not follow the best weights cannot continue a run that must.
    name = f"last-{digest(best_weights(settings))}" if settings.early_stopping else "last"
    checkpoint = EpochCheckpoint(scratch / f"{name}.ckpt", progress)
    callbacks: list[Callback] = [recorder, divergence, checks, checkpoint]
    callbacks += [best] * settings.early_stopping
    callbacks += [] if run.seeds_itself else [SameBatches(run.seed)]
    session = Session(run, scratch, gpu, callbacks)
    built, diverged = session.built, False
    try:
        # Scoring then meets the generators as `setup` did, so a random split comes out the same.
        with isolate_rng(), refusing_bad_settings(built.trainer):
            built.trainer.fit(
                built.model,
                datamodule=built.data,
                ckpt_path=checkpoint.usable(),
                **safe_loading(built.trainer),
            )
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None  # Lightning's own would report success.
    except (RefusalError, OSError):
        raise
    except Exception:
        if built.trainer.received_sigterm:  # It also reached a loader's workers.
            raise SystemExit(128 + signal.SIGTERM) from None
        # A model may trip over its own NaN before the watch next looks.
        if not divergence.sees_divergence(built.model):
            raise
        diverged = True
    weights = {"last": None if diverged else _copy_weights(built.model)}
    if settings.early_stopping:
        weights[best_weights(settings)] = best.weights
    finished = FinishedRun(
        seed=run.seed,
        config=run.config | ({"shortened_to": run.shortened_to} if run.shortened_to else {}),
        dropout_off=run.dropout_off,
        diverged=diverged,
        device=built.trainer.strategy.root_device.type,
        history=recorder.history,
        has_test=has_test(built.trainer),
        has_validation=checks.has_validation,
        has_batch_norm=bool(session.trained_norms()),
        seconds=time.monotonic() - start,
    )
    return finished, weights, session
