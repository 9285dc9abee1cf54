"""The stochastic delta rule as a Lightning callback."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_integer
from lightning_sdr._seeding import derive_seed, run_seed
from lightning_sdr.callbacks import sdr_checks, sdr_logs
from lightning_sdr.callbacks.base import PortableCallback
from lightning_sdr.callbacks.batch_norm import is_last_step, refresh_batch_norm
from lightning_sdr.callbacks.cadence import Cadence
from lightning_sdr.callbacks.step_guard import StepGuard
from lightning_sdr.sdr.engine import Engine
from lightning_sdr.sdr.leaks import DerivedWeights
from lightning_sdr.sdr.rule import Rule
from lightning_sdr.sdr.state import FORMAT_VERSION, check_version


class StochasticDeltaRule(PortableCallback):
    """Trains at weights μ + σ·ε, with σ ← ζ·(σ + β·|g|). Everything else sees μ.

    Args:
        beta: How much of the gradient's magnitude an update adds to σ.
        zeta: The share of σ that an update keeps in the first epoch, in (0, 1].
        updates_per_epoch: How often σ is updated; twice an epoch if no cadence is given.
        every_n_steps: The other cadence, in optimiser steps; 1 is every batch.
        anneal: How ζ falls: "hyperbolic", "exponential", "power" or "constant".
        anneal_rate: The rate of the hyperbolic and exponential falls.
        early_layer_factor: Multiplies ζ in the first half of the selected tensors.
        sigma_init: "reference", "half_xavier" or a constant.
        distribution: The law of ε: "gaussian", "uniform", "gamma", "beta", "lognormal",
            "binomial" or a `Distribution`. It is standardised to mean 0 and variance 1.
        noise_ratio: Makes the noise last. In each tensor of two or more dimensions, σ starts
            at this multiple of rms μ, and each update puts it back there.
        ramp_epochs: Epochs over which the ratio rises from a tenth of `noise_ratio`.
        include: Globs of the parameter names to select; all by default.
        exclude: Globs of the parameter names to leave alone.
        start_step: Optimiser steps to take before the first draw.
        seed: Seeds σ and ε; by default the run's seed.
        name: Tells two callbacks apart in logs, checkpoints and seeds; a second one needs it.
        log_histograms: Send a histogram of each σ to TensorBoard every epoch.
    """

    def __init__(
        self,
        *,
        beta: float = 0.05,
        zeta: float = 0.7,
        updates_per_epoch: int | None = None,
        every_n_steps: int | None = None,
        anneal: str = "hyperbolic",
        anneal_rate: float = 0.1,
        early_layer_factor: float = 0.9,
        sigma_init: float | str = "reference",
        distribution: str | Distribution = "gaussian",
        noise_ratio: float | None = None,
        ramp_epochs: int = 0,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        start_step: int = 0,
        seed: int | None = None,
        name: str | None = None,
        log_histograms: bool = False,
    ) -> None:
        self._rule = Rule(
            beta=beta,
            zeta=zeta,
            anneal=anneal,
            anneal_rate=anneal_rate,
            early_layer_factor=early_layer_factor,
            sigma_init=sigma_init,
            distribution=distribution,
            noise_ratio=noise_ratio,
            ramp_epochs=ramp_epochs,
            include=include,
            exclude=exclude,
        )
        self._cadence = Cadence(updates_per_epoch, every_n_steps, start_step)
        self._seed = None if seed is None else check_integer("seed", seed, 0)
        self._name = name
        self._log_histograms = log_histograms
        self._engine: Engine | None = None
        self._loaded: dict[str, Any] | None = None
        self._guard: StepGuard | None = None
        self._watch: sdr_checks.Watch | None = None
        self._noisy_batch = self._stale_batch_norm = False

    @property
    def _noise(self) -> Engine:
        """The engine, with any loaded state: that arrives before the model is on its device."""
        if self._engine is None:
            raise RuntimeError(
                "This callback has no σ, as no Trainer has run it in this process; after "
                "ddp_spawn, read σ from a checkpoint's 'callbacks' entry."
            )
        if self._loaded is not None:
            self._engine.load_state_dict(self._loaded)
            self._loaded = None
        return self._engine

    @property
    def sigma(self) -> dict[str, Tensor]:
        """The live float32 σ of each parameter that has been trainable, by name."""
        if self._engine is None and self._loaded is not None:
            return dict(self._loaded["sigma"])
        return self._noise.sigma()

    def sampled(self) -> AbstractContextManager[None]:
        """Hold one draw in the parameters. It does not disturb the training draws."""
        return self._noise.sampled()

    def summary(self) -> dict[str, float]:
        """Return `zeta`, `sigma_mean` and `noise_to_weight` (rms σ over rms μ)."""
        return self._noise.summary()

    @property
    @override
    def state_key(self) -> str:
        return "StochasticDeltaRule" + ("" if self._name is None else f"[{self._name}]")

    @override
    def state_dict(self) -> dict[str, Any]:
        noise: dict[str, Any] = {"version": FORMAT_VERSION, "sigma": {}}
        if self._loaded is not None:
            noise = self._loaded
        elif self._engine is not None and self._engine.slots is not None:
            noise = self._engine.state_dict()
        return noise | self._cadence.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        self._cadence.load_state_dict(state_dict)
        # The Tuner saves a callback that has not met the parameters yet.
        self._loaded = state_dict if "seed" in state_dict else None
        if self._engine is not None:
            self._engine.reset()

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.state_key not in checkpoint["callbacks"]:
            self.load_state_dict({"version": FORMAT_VERSION})
            if trainer.state.fn == "fit":
                rank_zero_warn(f"The checkpoint has no σ for {self.state_key}; SDR starts fresh.")

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            sdr_checks.check_strategy(trainer.strategy)
        if self._engine is None or self._engine.model is not pl_module:
            if self._engine is not None and self._loaded is None:
                self._cadence.load_state_dict({})
            seed = trainer.strategy.broadcast(run_seed()) if self._seed is None else self._seed
            if self._name is not None:
                seed = derive_seed(seed, self._name)
            self._engine = Engine(pl_module, self._rule, seed)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch = sdr_checks.Watch(trainer, pl_module)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sdr_checks.check_optimizers(trainer)
        self._cadence.begin_run(trainer)
        slots = self._noise.select()
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(other, StochasticDeltaRule) and other is not self:
                sdr_checks.check_disjoint(slots, other._noise.select())
        sdr_checks.warn_of_zero_grad_hooks(trainer)
        self._noise.epoch = trainer.current_epoch
        self._noise.optimizers = () if pl_module.automatic_optimization else trainer.optimizers
        self._guard = StepGuard(trainer, self._noise.restore, partial(self._before_step, trainer))

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._cadence.begin_batch(batch_idx)
        noise = self._noise
        noise.epoch = trainer.current_epoch
        # SWA's last epoch has no backward: it measures BatchNorm statistics, which belong to μ.
        measuring = trainer.fit_loop._skip_backward
        self._noisy_batch = self._cadence.started and not measuring
        self._stale_batch_norm = self._noisy_batch and self._rule.noise_ratio is not None
        if self._noisy_batch and self._watch:
            if self._cadence.starts_late_and_now:
                noise.follow_means()  # An earlier save may have fixed σ at older weights.
            # These counters also repeat a batch's draw when a save fell inside that batch.
            noise.draw(trainer.current_epoch, batch_idx, self._cadence.steps)
            self._watch.after_draw(noise.banks)

    def _before_step(self, trainer: Trainer, index: int, grad_scale: float | Tensor) -> None:
        optimizer = index if self._noise.optimizers else None
        self._noise.restore(optimizer)
        due = self._cadence.count_step(trainer, index)
        if self._noisy_batch and self._watch:
            self._watch.before_step()
            if due:
                self._noise.update(grad_scale, optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if sdr_logs.is_logging_step(trainer):
            self._report(trainer)
        # Here, not at the end of training, so that the last validation and checkpoint gain too.
        if self._stale_batch_norm and is_last_step(trainer, batch_idx):
            self._refresh_batch_norm(trainer, pl_module)

    def _refresh_batch_norm(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stale_batch_norm = False
        refresh_batch_norm(trainer, pl_module, derive_seed(self._noise.seed, trainer.global_rank))

    @property
    def _log_prefix(self) -> str:
        return "sdr" if self._name is None else f"sdr/{self._name}"

    def _report(self, trainer: Trainer) -> None:
        if self._noisy_batch and self._watch:
            figures = self.summary()
            sdr_logs.log_figures(trainer, self._log_prefix, figures)
            sustained = self._rule.noise_ratio is not None
            self._watch.judge_noise(trainer, figures["noise_to_weight"], sustained=sustained)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer)
        if self._log_histograms:
            sdr_logs.log_histograms(trainer, self._log_prefix, self.sigma)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stale_batch_norm:
            self._refresh_batch_norm(trainer, pl_module)
        DerivedWeights(pl_module).refresh()
        if self._watch:
            self._watch.report_missing_gradients()
        self._detach()

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._detach()

    def _detach(self) -> None:
        if self._guard:
            self._guard.remove()
        self._guard = self._watch = None
        self._noisy_batch = self._stale_batch_norm = False
        if self._engine:
            self._engine.optimizers = ()
            self._engine.release()
