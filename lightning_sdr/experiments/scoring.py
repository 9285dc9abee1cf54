"""Scoring a run's stored weights, as they are or perturbed. Each score is computed once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch.nn.modules.batchnorm import _BatchNorm
from typing_extensions import override

from lightning_sdr._seeding import derive_seed
from lightning_sdr.experiments.confinement import Confinement
from lightning_sdr.experiments.files import Json, read_json, write_json
from lightning_sdr.experiments.metrics import scalars
from lightning_sdr.experiments.perturbations import add_noise, round_weights
from lightning_sdr.experiments.runs import Run, Store, digest, trainer_options
from lightning_sdr.experiments.training import WEIGHTS_FILE
from lightning_sdr.recipes import build

_FORMAT, _VERSION = "lightning-sdr score", 1
REFRESH_BATCHES = 100


@dataclass(frozen=True)
class Probe:
    """One pass over a split, with the last or the best weights."""

    split: str
    weights: str = "last"
    refreshed: bool = False
    bits: int = 0
    noise: float = 0.0
    draw: int = 0

    def path(self, run: Run, store: Store) -> Path:
        return store.folder(run) / "scores" / f"{self.split}-{digest(astuple(self))}.json"


def stored_scores(run: Run, store: Store, probe: Probe) -> Json | None:
    """Return the metrics by name, or None if the run diverged before it had such weights."""
    scores: Json | None = read_json(probe.path(run, store), _FORMAT, _VERSION)["scores"]
    return scores


class _ReadyToTrainError(Exception):
    pass


class _Prepare(Callback):
    """Set the weights at the last moment, when even a model that builds itself late has them."""

    def __init__(self) -> None:
        self.action: Callable[[LightningModule], None] = lambda module: None

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        raise _ReadyToTrainError

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.action(pl_module)

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.action(pl_module)


class _Scorer:
    def __init__(self, run: Run, folder: Path, devices: int | list[int]) -> None:
        self._seed = run.seed
        self._prepare = _Prepare()
        trainer = run.config["trainer"] | {"callbacks": None}
        config = run.config | {"sdr": None, "evolutional_dropout": None, "trainer": trainer}
        options = trainer_options(folder, devices) | {"enable_checkpointing": False}
        callbacks = [self._prepare, Confinement(folder)]
        built = build(config, seed=run.seed, callbacks=callbacks, **options)
        self._trainer, self._model, self._data = built.trainer, built.model, built.data
        # A user's setup may split at random, or fit a scaler. So go through the start of a fit
        # again, and begin every stage from the generators' state that training began from.
        with isolate_rng(), suppress(_ReadyToTrainError):
            self._trainer.fit(self._model, datamodule=self._data)
        self._training_loaders = self._trainer.train_dataloader
        self._first_counts = {
            layer: int(layer.num_batches_tracked)
            for layer in self._model.modules()
            if isinstance(layer, _BatchNorm) and layer.num_batches_tracked is not None
        }

    def _evaluate(self, split: str, action: Callable[[LightningModule], None]) -> dict[str, float]:
        self._prepare.action = action
        loop = self._trainer.test if split == "test" else self._trainer.validate
        with isolate_rng():
            loaders = loop(self._model, datamodule=self._data, verbose=False)
        return scalars({name: value for logged in loaders for name, value in logged.items()})

    def score(self, weights: dict[str, Any], probe: Probe) -> dict[str, float]:
        def load(module: LightningModule) -> None:
            module.load_state_dict(weights)
            if probe.bits:
                round_weights(module, probe.bits)
            if probe.noise:
                add_noise(module, probe.noise, derive_seed(self._seed, probe.draw))

        return self._evaluate(probe.split, load)

    def refreshed(self, weights: dict[str, Any], split: str) -> dict[str, Any]:
        """Return `weights` with BatchNorm statistics measured afresh on training batches.

        The batches take the place of `split`'s. Unlike `update_bn`, that needs no `forward`, runs
        the DataModule's transfer hooks, and leaves dropout and every other noise off.
        """
        if not any(name.endswith("running_mean") for name in weights):
            return weights
        momenta: dict[_BatchNorm, float | None] = {}

        def start(module: LightningModule) -> None:
            module.load_state_dict(weights)
            for layer, first_count in self._first_counts.items():
                if layer.num_batches_tracked != first_count:  # Otherwise it was frozen.
                    momenta[layer], layer.momentum = layer.momentum, None
                    layer.reset_running_stats()
                    layer.train()

        source: Any = self._model if self._data is None else self._data
        stage = "test" if split == "test" else "val"
        loader, limit = f"{stage}_dataloader", f"limit_{stage}_batches"
        usual_limit = getattr(self._trainer, limit)

        def training_batches() -> Iterator[Any]:
            loaders = CombinedLoader(self._training_loaders, "max_size_cycle")
            return (batch for batch, _, _ in loaders)

        setattr(source, loader, training_batches)
        setattr(self._trainer, limit, REFRESH_BATCHES)
        self._evaluate(split, start)
        delattr(source, loader)
        setattr(self._trainer, limit, usual_limit)
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        state = self._model.state_dict()
        statistics = ("running_mean", "running_var", "num_batches_tracked")
        return weights | {name: state[name].clone() for name in state if name.endswith(statistics)}


def score(run: Run, store: Store, probes: Sequence[Probe], devices: int | list[int] = 1) -> None:
    """Compute and store the scores that are still missing."""
    if not (missing := [probe for probe in probes if not probe.path(run, store).exists()]):
        return
    stored = torch.load(store.folder(run) / WEIGHTS_FILE, weights_only=True)
    scorer, refreshed = _Scorer(run, store.folder(run), devices), None
    for probe in missing:
        scores, weights = None, stored.get(probe.weights)
        if weights is not None:
            if probe.refreshed:
                weights = refreshed = refreshed or scorer.refreshed(weights, probe.split)
            scores = scorer.score(weights, probe)
        content = {"format": _FORMAT, "version": _VERSION, "probe": vars(probe), "scores": scores}
        write_json(probe.path(run, store), content)
