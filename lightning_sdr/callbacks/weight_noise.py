"""Any rule for perturbing weights, as a Lightning callback."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_sdr._docs import inherit_arguments
from lightning_sdr._seeding import run_seed
from lightning_sdr.callbacks import checks, internals, logs, shipping
from lightning_sdr.callbacks.base import PortableCallback
from lightning_sdr.callbacks.shared import NoiseCallback
from lightning_sdr.callbacks.step_guard import StepGuard
from lightning_sdr.noise.shipping import interrupt_run


@inherit_arguments
@dataclass(kw_only=True, eq=False, repr=False)
class WeightNoiseCallback(NoiseCallback, PortableCallback):
    """Trains at the weights that `rule` draws. The optimiser moves the exact ones.

    Args:
        log_histograms: Send a histogram of each σ to TensorBoard every epoch.
    """

    log_histograms: bool = False
    _state_name: ClassVar[str] = "WeightNoiseCallback"
    _log_name: ClassVar[str] = "weight_noise"

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self._watch: checks.Watch | None = None
        self._guard: StepGuard | None = None
        self._wants_exact = False

    def __getstate__(self) -> dict[str, Any]:
        # A module may hold its callback, and be pickled or copied in the middle of a fit.
        return self.__dict__ | {"_watch": None, "_guard": None}

    @property
    @override
    def state_key(self) -> str:
        return self._state_name + ("" if self.name is None else f"[{self.name}]")

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._step.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._step.load_state_dict(state_dict)
        # Lightning calls this after every `on_load_checkpoint`, which may load weights too.
        if self._wants_exact:
            self._step.load_exact()
        self._wants_exact = False

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        internals.count_saved_batch(trainer)
        saved = checkpoint["callbacks"].get(self.state_key)
        fresh = not self._step.load_state_dict(saved)
        if trainer.state.fn == "fit":
            shipping.resume_average(trainer, checkpoint)
        # Under the same rule, μ replaces the rounded weights only when it is needed.
        self._wants_exact = saved is not None and not self._step.ships_as(saved)
        if fresh and trainer.state.fn == "fit" and self.rule.uses("initial_state"):
            rank_zero_warn(f"The checkpoint has no σ for {self.state_key}, which starts fresh.")

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            checks.check_strategy(trainer.strategy)
        if self._step.model is not pl_module:
            self._step.attach(pl_module, trainer.strategy.broadcast(run_seed()))
        if self._step.rounds_evaluation or self._step.follows_norms:
            shipping.wrap_saving(trainer)
        internals.show_checkpoint(trainer, self._load_for_evaluation)

    def _load_for_evaluation(self, checkpoint: dict[str, Any]) -> None:
        if (saved := checkpoint["callbacks"].get(self.state_key)) is not None:
            self._step.load_state_dict(saved)
            if not self._step.ships_as(saved):
                self._step.load_exact()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch = checks.Watch(trainer, self._step)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checks.check_optimizers(trainer)
        count = len(trainer.optimizers)
        self._step.begin_run(
            internals.position_of(trainer, internals.batches_done_in_epoch(trainer)),
            [trainer.global_step // count for _ in range(count)],
            [step for step in shipping.steps_of(trainer) if step is not self._step],
        )
        self._watch = self._watch or checks.Watch(trainer, self._step)
        self._guard = StepGuard.of(trainer)
        self._guard.join(self._step, self._watch)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        logs_now = internals.is_logging_step(trainer)
        self._step.reconcile(trainer.strategy.model, waits_anyway=logs_now)
        if logs_now:
            self._report(trainer)

    def _report(self, trainer: Trainer) -> None:
        if not (self._watch and self._step.noisy):
            return
        self._watch.report_unfreezing()
        if figures := self.summary():
            logs.log_figures(trainer, self._named(self._log_name), figures)
            self._watch.judge_noise(figures.get("noise_to_weight", 0))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step.reconcile(trainer.strategy.model, waits_anyway=True)
        self._report(trainer)
        if self._watch:
            self._watch.end_epoch(trainer)
        if self.log_histograms:
            logs.log_histograms(trainer, self._named(self._log_name), self.sigma)

    def _begin_evaluation(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = self._step
        if step.rounds_evaluation and trainer.state.fn != "fit" and step.engine.slots is None:
            step.selection.warn_of_gaps(pl_module)
        if step.changes_what_ships:
            shipping.ShippedEvaluation.join(trainer)

    on_validation_start = on_test_start = on_predict_start = _begin_evaluation

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.report_missing_gradients()
        self._leave_guard()
        if self._step is shipping.steps_of(trainer)[0]:
            shipping.end_after_all_hooks(trainer)

    def _leave_guard(self) -> None:
        guard, self._guard, self._watch = self._guard, None, None
        if guard:
            guard.leave(self._step)

    def _detach(self, *_: Any, **__: Any) -> None:
        self._leave_guard()
        self._step.release()

    teardown = _detach

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        try:
            # After Ctrl-C the model is sound and will be used; after an error it may not even run.
            if self._step.is_running and not isinstance(exception, Exception):
                interrupt_run(shipping.steps_of(trainer))
        finally:
            self._detach()
