"""A run's Trainer, model and data, kept inside the run's folder and silent."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary, ProgressBar
from lightning.pytorch.callbacks.spike import SpikeDetection
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch.nn.modules.batchnorm import _NormBase
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.callbacks.internals import callbacks_of, set_callbacks
from lightning_sdr.experiments.plan.inspection import rate_attribute
from lightning_sdr.experiments.run_spec import NOISE_CALLBACKS, RunSpec
from lightning_sdr.noise.batch_norm.refresh import running_norms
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


class _ReadyToTrainError(Exception):
    pass


class Session(Callback):
    """Builds a run, and is the callback that every fit and every scoring pass of it has."""

    def __init__(
        self, run: RunSpec, folder: Path, gpu: int | None, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.run, self._folder = run, folder
        self._first_counts: list[int] = []
        self._rehearsing = False
        folder.mkdir(parents=True, exist_ok=True)
        self.built = run.build(
            [self, *callbacks],
            devices=1
            if gpu is None or run.config["trainer"].get("accelerator") == "cpu"
            else [gpu],
            default_root_dir=folder,
            logger=_SilentLogger(folder),
        )
        self.given_callbacks = list(callbacks_of(self.built.trainer))

    def rehearse(self) -> None:
        """Go through the start of a fit, as `setup` may split at random or fit a scaler."""
        trainer = self.built.trainer
        self._rehearsing, trainer.num_sanity_val_steps = True, 0
        set_callbacks(trainer, [self])
        with isolate_rng(), suppress(_ReadyToTrainError):
            trainer.fit(self.built.model, datamodule=self.built.data)

    def trained_norms(self) -> list[_NormBase]:
        """Return the BatchNorm layers whose present statistics come from this run's batches."""
        model = self.built.model
        layers = zip(
            running_norms(model), _batches_tracked(model), self._first_counts, strict=False
        )
        return [layer for layer, now, then in layers if now != then]

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Only now are those from the module's `configure_callbacks` there too.
        callbacks = callbacks_of(trainer)
        silent = [one for one in callbacks if not isinstance(one, ProgressBar | ModelSummary)]
        set_callbacks(trainer, silent)
        trainer.strategy.checkpoint_io = _ConfinedIO(self._folder)
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint):
                # It stays, since a module may look for it, but nobody would read its files.
                callback.dirpath = str(self._folder / "checkpoints")
                callback.save_top_k, callback.save_last = 0, False
            elif isinstance(callback, SpikeDetection):
                callback.exclude_batches_path = self._folder / "skip_batches.json"
            elif isinstance(callback, NOISE_CALLBACKS) and callback not in self.given_callbacks:
                raise RefusalError(
                    f"{type(pl_module).__name__}.configure_callbacks adds "
                    f"{type(callback).__name__}, so the control would have it too; give it as an "
                    "arm instead."
                )

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for module in pl_module.modules():
            if self.run.dropout_off and (attribute := rate_attribute(module)):
                setattr(module, attribute, 0.0)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_counts = self._first_counts or _batches_tracked(pl_module)
        if self._rehearsing:
            raise _ReadyToTrainError

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._first_counts}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_counts = state_dict["counts"]
