"""Training one run to its weights, or continuing it. Test data is not read."""

import math
import pickle
import random
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed, seed_global_generator
from lightning_sdr.callbacks.internals import metrics_of_running_loop, restart_training_batches
from lightning_sdr.experiments.metrics import merit, scalars
from lightning_sdr.experiments.plan.inspection import rate_attribute
from lightning_sdr.experiments.records import FinishedRun, Question, StateDict
from lightning_sdr.experiments.run.guards import DivergenceWatch, EarlyChecks, has_test
from lightning_sdr.experiments.run.inputs import Inputs, changed
from lightning_sdr.experiments.run.probes import best_weights
from lightning_sdr.experiments.run.recording import Recorder
from lightning_sdr.experiments.run.session import Session
from lightning_sdr.experiments.run_spec import RunSpec, digest
from lightning_sdr.recipes.checkpoints import safe_loading
from lightning_sdr.recipes.stacking import is_ours

Progress = Callable[[float], None]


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
        """Return the checkpoint to continue from, if one loads and its data is unchanged."""
        if not self._path.exists():
            return None
        try:
            saved = torch.load(self._path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged archive can raise nearly anything.
            unsafe = isinstance(error, pickle.UnpicklingError)
            cause = "holds more than tensors and plain values" if unsafe else "is damaged"
            warnings.warn(f"{self._path} {cause}, so that run starts again.", stacklevel=1)
            return None
        return None if changed(saved["callbacks"].get(Inputs.__qualname__, {})) else self._path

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
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided:
            return value.detach().to("cpu", copy=True)
        place = value.data_ptr(), value.dtype, value.shape, value.stride()
        if place not in copies:
            copies[place] = value.detach().to("cpu", copy=True)
        return copies[place]

    state = module.state_dict()  # Changed in place, as it also carries the layers' versions.
    state.update({name: copy(value) for name, value in state.items()})
    return state


class _DropoutOff(Callback):
    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for module in pl_module.modules():
            if attribute := rate_attribute(module):
                setattr(module, attribute, 0.0)


class _BestWeights(Callback):
    """Keep the weights that validated best."""

    def __init__(self, question: Question) -> None:
        self._question = question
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
        score = scalars(metrics_of_running_loop(trainer), "validation").get(self._question.metric)
        if self._validated and merit(score, self._question.mode) > self._merit:
            self._merit, self.weights = merit(score, self._question.mode), self._validated
        self._validated = None


@dataclass(frozen=True)
class Trained:
    """`weights` has None for those that the run diverged too early to have."""

    finished: FinishedRun
    weights: dict[str, StateDict | None]
    session: Session


def _seeds_itself(run: RunSpec) -> bool:
    sections = [run.config["model"], run.config["data"]]
    return all(section and is_ours(section["class_path"]) for section in sections)


def train(
    run: RunSpec,
    question: Question,
    inputs: Inputs,
    scratch: Path,
    gpu: int | None,
    progress: Progress | None,
) -> Trained:
    """Train `run`, or continue it."""
    recorder, divergence = Recorder(), DivergenceWatch()
    checks, best = EarlyChecks(question), _BestWeights(question)
    # A checkpoint that did not follow the best weights cannot continue a run that must.
    name = f"last-{digest(best_weights(question))}" if question.early_stopping else "last"
    checkpoint = EpochCheckpoint(scratch / f"{name}.ckpt", progress)
    callbacks: list[Callback] = [inputs, recorder, divergence, checks, checkpoint]
    callbacks += [best] * question.early_stopping + [_DropoutOff()] * run.dropout_off
    callbacks += [] if _seeds_itself(run) else [SameBatches(run.seed)]
    session = Session(run, scratch, gpu, callbacks)
    built, diverged = session.built, False
    checks.meet(built)
    try:
        # Scoring then meets the generators as `setup` did, so a random split comes out the same.
        with isolate_rng():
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
    if question.early_stopping:
        weights[best_weights(question)] = best.weights
    finished = FinishedRun(
        seed=run.seed,
        config=run.config,
        dropout_off=run.dropout_off,
        diverged=diverged,
        device=built.trainer.strategy.root_device.type,
        history=recorder.history,
        has_test=has_test(built),
        has_validation=checks.has_validation,
        has_batch_norm=bool(session.trained_norms()),
    )
    return Trained(finished, weights, session)
