"""Which scores a comparison needs of a run's weights, exact or perturbed, and taking them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn
from typing_extensions import override

from lightning_sdr import Rounding, round_weights
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed
from lightning_sdr.callbacks.internals import set_callbacks
from lightning_sdr.experiments.metrics import scalars
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.plan.inspection import uneven_weights
from lightning_sdr.experiments.records import Condition, FinishedRun, Probe, Score, Split
from lightning_sdr.experiments.run.session import Session
from lightning_sdr.experiments.stored import rounded
from lightning_sdr.formats.floats import exactly
from lightning_sdr.noise.batch_norm.refresh import remeasuring
from lightning_sdr.noise.model.selection import input_widths

VALIDATION = Probe("validation")
REFRESH_BATCHES = 100
StateDict = dict[str, Any]
_Action = Callable[[LightningModule], None]


def best_weights(settings: Settings) -> str:
    return f"{settings.mode} {settings.metric}"


def conditions(
    settings: Settings, split: Split
) -> Iterator[tuple[Condition, float | None, list[Probe]]]:
    """Yield each condition with its level, mildest first, and the probes whose mean scores it."""
    yield "final", None, [Probe(split)]
    if settings.early_stopping:
        yield "early_stopping", None, [Probe(split, best_weights(settings))]
    if settings.bits or settings.weight_noise:
        yield "refreshed", None, [Probe(split, refreshed=True)]
    size, grid = settings.group_size, settings.rounding_grid
    for bits in reversed(settings.bits):
        yield "bits", bits, [Probe(split, refreshed=True, bits=bits, group_size=size, grid=grid)]
    for level in settings.weight_noise:
        draws = range(settings.noise_draws)
        noisy = [Probe(split, refreshed=True, noise=level, draw=draw) for draw in draws]
        yield "weight_noise", level, noisy


def splits(settings: Settings, finished: FinishedRun) -> list[Split]:
    """Return the splits that a run is scored on, with the one that decides first."""
    if settings.validation_only or not finished.has_test:
        return ["validation"]
    validated = finished.diverged or finished.history.validation_curve(settings.metric)
    return ["test", "validation"] if validated and finished.has_validation else ["test"]


def all_probes(settings: Settings, finished: FinishedRun) -> list[Probe]:
    probes = (
        finished.applicable(probe)
        for split in splits(settings, finished)
        for _, _, drawn in conditions(settings, split)
        for probe in drawn
    )
    return list(dict.fromkeys(probes))


def _matrices(model: nn.Module) -> list[nn.Parameter]:
    tensors = [p for p in model.parameters() if p.ndim >= 2 and p.is_floating_point() and p.numel()]
    if not tensors:
        raise RefusalError(
            "bits and weight_noise change parameters of two or more dimensions, and "
            f"{type(model).__name__} has none; leave both options out."
        )
    return tensors


def round_to_bits(model: nn.Module, probe: Probe) -> None:
    _matrices(model)
    rule = Rounding(probe.bits, group_size=probe.group_size, grid=probe.grid)
    uneven = uneven_weights(input_widths(model), probe.group_size)
    round_weights(model, rule, exclude=exactly(uneven) or None)


@torch.no_grad()
def add_noise(model: nn.Module, level: float, seed: int) -> None:
    """Add Gaussian noise whose standard deviation is `level` times each tensor's rms."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "weight noise"))
    for weight in _matrices(model):
        noise = torch.randn(weight.shape, generator=generator).to(weight.device)
        finite = weight[weight.isfinite()].float()  # A mask's entries are no weights.
        weight.add_(noise * (level * finite.square().mean().sqrt().nan_to_num()))


class _Prepare(Callback):
    """Set the weights at the last moment, when even a model that builds itself late has them."""

    def __init__(self, action: _Action) -> None:
        self._action = action

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._action(pl_module)

    on_test_start = on_validation_start


class Scorer:
    """Scores without the run's callbacks, unless it is one of them that logs the `metric`."""

    def __init__(self, session: Session, metric: str) -> None:
        self._session, self._metric = session, metric
        self._built = session.built
        self._training_loaders = session.built.trainer.train_dataloader
        self._callbacks: list[Callback] = []
        self._unused = [
            callback
            for callback in session.given_callbacks
            if not type(callback).__module__.startswith(("lightning.", "lightning_sdr."))
        ]
        self._refreshed: dict[int, StateDict] = {}

    def score(self, weights: StateDict, probe: Probe) -> Score:
        if probe.refreshed:
            if probe.bits not in self._refreshed:
                self._refreshed[probe.bits] = self._refresh(weights, probe)
            weights = self._refreshed[probe.bits]

        def load(module: LightningModule) -> None:
            module.load_state_dict(weights)
            if probe.bits:
                round_to_bits(module, probe)
            if probe.noise:
                add_noise(module, probe.noise, derive_seed(self._session.run.seed, probe.draw))

        metrics = self._evaluate(probe.split, load)
        if self._metric not in metrics and self._unused:
            self._callbacks, self._unused = self._unused, []
            metrics = self._evaluate(probe.split, load)
        return Score(probe, rounded(metrics))

    def _evaluate(self, split: Split, action: _Action) -> dict[str, float]:
        trainer = self._built.trainer
        set_callbacks(trainer, [self._session, *self._callbacks, _Prepare(action)])
        loop = trainer.test if split == "test" else trainer.validate
        with isolate_rng():
            loaders = loop(self._built.model, datamodule=self._built.data, verbose=False)
        return scalars({name: value for logged in loaders for name, value in logged.items()}, split)

    def _refresh(self, weights: StateDict, probe: Probe) -> StateDict:
        """Return `weights` with BatchNorm statistics measured afresh on training batches.

        They are measured at the rounded weights, as a model that ships has them, but without a
        score's noise, which nobody knows beforehand. The batches take the place of the split's.
        That needs no `forward`, runs the DataModule's transfer hooks, and leaves dropout off.
        """
        trainer, model, data = self._built.trainer, self._built.model, self._built.data
        stage = "test" if probe.split == "test" else "val"
        loader, limit = f"{stage}_dataloader", f"limit_{stage}_batches"

        def training_batches() -> Iterator[Any]:
            loaders = CombinedLoader(self._training_loaders, "max_size_cycle")
            return (batch for batch, _, _ in loaders)

        with ExitStack() as stack:

            def start(module: LightningModule) -> None:
                module.load_state_dict(weights)
                if probe.bits:
                    round_to_bits(module, probe)
                stack.enter_context(remeasuring(self._session.trained_norms()))

            source = model if data is None else data
            stack.callback(setattr, trainer, limit, getattr(trainer, limit))
            stack.callback(setattr, source, loader, getattr(source, loader))
            setattr(source, loader, training_batches)
            setattr(trainer, limit, REFRESH_BATCHES)
            self._evaluate(probe.split, start)
        state = model.state_dict()
        measured = [name for name in state if name.endswith(("running_mean", "running_var"))]
        return weights | {name: state[name].clone() for name in measured}
