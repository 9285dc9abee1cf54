"""A run's Trainer, model and data, kept inside the run's folder and silent."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.callbacks.spike import SpikeDetection
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch.nn.modules.batchnorm import _NormBase
from typing_extensions import override

from lightning_sdr.callbacks.internals import callbacks_of, set_callbacks
from lightning_sdr.experiments.building import build_run
from lightning_sdr.experiments.run_spec import RunSpec
from lightning_sdr.noise.batch_norm import running_norms
from lightning_sdr.recipes.checkpoints import AtomicCheckpointIO


class _ConfinedIO(AtomicCheckpointIO):
    """Gives each checkpoint that is meant for another place a stand-in inside `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder.resolve()

    def _inside(self, path: str | Path) -> Path:
        if "://" not in str(path) and Path(path).resolve().is_relative_to(self._folder):
            return Path(path)
        return self._folder / f"{hashlib.sha256(str(path).encode()).hexdigest()[:16]}.ckpt"

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        # A factory's hyperparameters may be any objects, and no resume needs them.
        kept = {key: part for key, part in checkpoint.items() if "hyper_parameters" not in key}
        super().save_checkpoint(kept, self._inside(path))

    @override
    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        stand_in = self._inside(path)
        return super().load_checkpoint(stand_in if stand_in.exists() else path, *args, **kwargs)

    @override
    def remove_checkpoint(self, path: str | Path) -> None:
        self._inside(path).unlink(missing_ok=True)


class Confinement(Callback):
    """Acts in `setup`, when the callbacks from the module's `configure_callbacks` are there too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.strategy.checkpoint_io = _ConfinedIO(self._folder)
        for callback in callbacks_of(trainer):
            if isinstance(callback, ModelCheckpoint):
                # It stays, since a module may look for it, but nobody would read its files.
                callback.dirpath = str(self._folder / "checkpoints")
                callback.save_top_k, callback.save_last = 0, False
            elif isinstance(callback, SpikeDetection):
                callback.exclude_batches_path = self._folder / "skip_batches.json"


class _SilentLogger(DummyLogger):
    """Lets code that expects a logger run, and keeps nothing."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return str(self._folder)


def _batches_tracked(module: LightningModule) -> list[int]:
    counters = (layer.num_batches_tracked for layer in running_norms(module))
    return [0 if counter is None else int(counter) for counter in counters]


class _FirstCounts(Callback):
    """Remembers how many batches each BatchNorm layer had seen before this run."""

    def __init__(self) -> None:
        self.counts: list[int] | None = None

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.counts is None:
            self.counts = _batches_tracked(pl_module)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.counts = state_dict["counts"]


class _ReadyToTrainError(Exception):
    pass


class _StopBeforeTraining(Callback):
    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        raise _ReadyToTrainError


class Session:
    def __init__(
        self, run: RunSpec, scratch: Path, gpu: int | None, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.seed = run.seed
        self.confinement, self._first = Confinement(scratch), _FirstCounts()
        scratch.mkdir(parents=True, exist_ok=True)
        on_gpu = gpu is not None and run.config["trainer"].get("accelerator") != "cpu"
        self.built = build_run(
            run,
            [self.confinement, self._first, *callbacks],
            devices=[gpu] if on_gpu else 1,
            default_root_dir=scratch,
            logger=_SilentLogger(scratch),
        )
        self.users_callbacks = [
            callback
            for callback in callbacks_of(self.built.trainer)
            if not type(callback).__module__.startswith(("lightning.", "lightning_sdr."))
        ]

    @classmethod
    def untrained(cls, run: RunSpec, scratch: Path, gpu: int | None) -> Self:
        """Go through the start of a fit, as `setup` may split at random or fit a scaler."""
        unchecked = run.config["trainer"] | {"num_sanity_val_steps": 0}
        session = cls(replace(run, config=run.config | {"trainer": unchecked}), scratch, gpu)
        built = session.built
        set_callbacks(built.trainer, [session.confinement, session._first, _StopBeforeTraining()])
        with isolate_rng(), suppress(_ReadyToTrainError):
            built.trainer.fit(built.model, datamodule=built.data)
        return session

    def trained_norms(self) -> list[_NormBase]:
        """Return the BatchNorm layers whose present statistics come from this run's batches."""
        model = self.built.model
        layers = zip(running_norms(model), _batches_tracked(model), strict=True)
        first = self._first.counts or []
        return [layer for (layer, now), then in zip(layers, first, strict=False) if now != then]
