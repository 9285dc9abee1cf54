"""Any rule for perturbing weights, as a Lightning callback."""

from collections.abc import Sequence
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_integer
from lightning_sdr._seeding import derive_seed, run_seed
from lightning_sdr.callbacks import checks, internals, logs
from lightning_sdr.callbacks.access import NoiseAccess
from lightning_sdr.callbacks.base import PortableCallback
from lightning_sdr.callbacks.cadence import Cadence
from lightning_sdr.callbacks.evaluation import DeployedEvaluation
from lightning_sdr.callbacks.internals import count_saved_batch
from lightning_sdr.callbacks.noisy_fit import NoisyFit
from lightning_sdr.callbacks.statistics import SETTLE_BATCHES, Statistics
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.schedule import Schedule
from lightning_sdr.noise.selection import Selection
from lightning_sdr.noise.state import FORMAT_VERSION, check_state


class WeightNoiseCallback(NoiseAccess, PortableCallback):
    """Trains at the weights that `rule` draws. Optimisers and checkpoints see the exact ones.

    Args:
        rule: What a draw is, such as `RelativeNoise(0.1)` or `Rounding(bits=4)`.
        include: Globs of the parameter names to select; all by default.
        exclude: Globs of the parameter names to leave alone.
        frozen: Also perturb the selected parameters that need no gradient, as LoRA's base.
        start_step: Optimiser steps to take before the first draw.
        updates_per_epoch: How often the rule reacts to gradients; by default the rule decides.
        every_n_steps: The other cadence, in optimiser steps; 1 is every batch.
        settle_batches: With lasting noise and BatchNorm, the run's last batches that have no
            noise, so that the running statistics settle. At most a quarter of the run; 0 is off.
        evaluate_rounded: Validate, test and predict at the weights that will ship, if the rule
            defines them, as `Rounding` does.
        seed: Seeds the rule's state and draws; by default the run's seed.
        name: Tells two callbacks apart in logs, checkpoints and seeds; a second one needs it.
        log_histograms: Send a histogram of each σ to TensorBoard every epoch.
    """

    _state_name: ClassVar[str] = "WeightNoiseCallback"
    _log_name: ClassVar[str] = "weight_noise"
    _saves_rule: ClassVar[bool] = True

    def __init__(
        self,
        rule: NoiseRule,
        *,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        frozen: bool = False,
        start_step: int = 0,
        updates_per_epoch: int | None = None,
        every_n_steps: int | None = None,
        settle_batches: int = SETTLE_BATCHES,
        evaluate_rounded: bool = True,
        seed: int | None = None,
        name: str | None = None,
        log_histograms: bool = False,
    ) -> None:
        self._selection = Selection(rule, include, exclude, frozen)
        self._cadence = Cadence(
            Schedule(updates_per_epoch, every_n_steps, start_step, rule.updates_per_epoch)
        )
        self._statistics = Statistics(settle_batches)
        self._evaluate_rounded = evaluate_rounded
        self._seed = None if seed is None else check_integer("seed", seed, 0)
        self._name = name
        self._log_histograms = log_histograms
        self._engine: Engine | None = None
        self._loaded: dict[str, Any] | None = None
        self._watch: checks.Watch | None = None
        self._fit: NoisyFit | None = None

    @property
    @override
    def _noise(self) -> Engine:
        """The engine, with any loaded state: that arrives before the model is on its device."""
        if self._engine is None:
            raise RuntimeError(
                "This callback has no σ and no model, as no Trainer has run it in this process; "
                "after ddp_spawn, read σ from a checkpoint's 'callbacks' entry, or round with "
                "lightning_sdr.round_weights or lightning_sdr.to_torchao."
            )
        if self._loaded is not None:
            self._engine.load_state_dict(self._loaded)
            self._loaded = None
        return self._engine

    @property
    @override
    def sigma(self) -> dict[str, Tensor]:
        """The float32 σ of each parameter that has one, by name. `DeltaRule`'s is live."""
        if self._engine is None and self._loaded is not None:
            return dict(self._loaded["sigma"])
        return self._noise.sigma()

    @property
    @override
    def state_key(self) -> str:
        return self._state_name + ("" if self._name is None else f"[{self._name}]")

    @override
    def state_dict(self) -> dict[str, Any]:
        noise: dict[str, Any] = {"version": FORMAT_VERSION, "sigma": {}}
        if self._loaded is not None:
            noise = self._loaded
        elif self._engine is not None and self._engine.slots is not None:
            noise = self._engine.state_dict() | {"epoch": int(self._engine.clock.epochs)}
            if self._saves_rule:
                noise |= {"rule": self.rule.describe(), "perturbed": self._engine.perturbed_names()}
        return noise | self._cadence.state_dict() | self._statistics.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_state(state_dict)
        self._cadence.load_state_dict(state_dict)
        self._statistics.load_state_dict(state_dict)
        # The Tuner saves a callback that has not met the parameters yet.
        self._loaded = state_dict if "seed" in state_dict and self._fits(state_dict) else None
        if self._engine is not None:
            self._engine.reset()

    def _fits(self, saved: dict[str, Any]) -> bool:
        return "rule" not in saved or saved["rule"]["name"] == self.rule.describe()["name"]

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        count_saved_batch(trainer)
        saved = checkpoint["callbacks"].get(self.state_key)
        if saved is None or not self._fits(saved):
            self.load_state_dict({"version": FORMAT_VERSION})
            if trainer.state.fn == "fit" and self.rule.uses("initial_state"):
                rank_zero_warn(f"The checkpoint has no σ for {self.state_key}, which starts fresh.")

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            checks.check_strategy(trainer.strategy)
        if self._engine is None or self._engine.model is not pl_module:
            if self._engine is not None and self._loaded is None:
                self._cadence.load_state_dict({})
            seed = trainer.strategy.broadcast(run_seed()) if self._seed is None else self._seed
            if self._name is not None:
                seed = derive_seed(seed, self._name)
            self._engine = Engine(pl_module, self._selection, seed)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch = checks.Watch(trainer, pl_module)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checks.check_optimizers(trainer)
        self._cadence.begin_run(trainer)
        slots = self._noise.select()
        for other in internals.callbacks_of(trainer):
            if isinstance(other, WeightNoiseCallback) and other is not self:
                checks.check_disjoint(slots, other._noise.select())
        if trainer.is_global_zero:
            self._selection.warn_of_gaps(pl_module)
        checks.warn_of_zero_grad_hooks(trainer)
        watch = self._watch or checks.Watch(trainer, pl_module)
        self._fit = NoisyFit(trainer, self._noise, self._cadence, self._statistics, watch)

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.begin_batch(batch_idx)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if internals.is_logging_step(trainer):
            self._report(trainer)

    @property
    def _log_prefix(self) -> str:
        return self._log_name + ("" if self._name is None else f"/{self._name}")

    def _report(self, trainer: Trainer) -> None:
        if self._fit and self._fit.noisy and (figures := self.summary()):
            logs.log_figures(trainer, self._log_prefix, figures)
            ratio = figures.get("noise_to_weight", 0)
            self._fit.watch.judge_noise(self.rule, ratio, self._noise.clock.progress)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer)
        if self._fit:
            self._fit.end_epoch()
        if self._log_histograms:
            logs.log_histograms(trainer, self._log_prefix, self.sigma)

    def _begin_evaluation(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluate_rounded and self.rule.uses("deploy"):
            if trainer.state.fn != "fit" and self._noise.slots is None and trainer.is_global_zero:
                self._selection.warn_of_gaps(pl_module)
            DeployedEvaluation(trainer, self._noise)

    on_validation_start = on_test_start = on_predict_start = _begin_evaluation

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.finish()
        self._detach()

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._detach()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach()

    def _detach(self) -> None:
        fit, self._fit, self._watch = self._fit, None, None
        if fit:
            fit.close()
        elif self._engine:
            self._engine.release()
