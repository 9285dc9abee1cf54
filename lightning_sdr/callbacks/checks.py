"""What weight noise refuses before the first step, and what it warns of once."""

import inspect
from collections.abc import Iterable, Iterator

from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import LBFGS, Optimizer

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a, some_names
from lightning_sdr.callbacks.internals import batches_done_in_epoch, callbacks_of
from lightning_sdr.noise.model.selection import Slot
from lightning_sdr.noise.step import Step

_WHAT_WORKS = (
    "use one device, 'ddp', 'ddp_spawn', or FSDP2 through "
    "ModelParallelStrategy(tensor_parallel_size=1)"
)
_REFUSED_STRATEGIES = {
    "FSDPStrategy": "it flattens the parameters",
    "XLAFSDPStrategy": "it flattens the parameters",
    "DeepSpeedStrategy": "it hides the gradients",
}
_LIBRARIES = ("lightning.", "pytorch_lightning.", "lightning_sdr.")
_FRAMEWORKS = ("torch.optim.", "lightning.", "pytorch_lightning.")
_PATIENCE_STEPS = 100
_NEGLIGIBLE_RATIO = 1e-3
_SWAMPING_RATIO = 1.5


def check_strategy(strategy: object) -> None:
    for name, reason in _REFUSED_STRATEGIES.items():
        if is_a(strategy, name):
            raise RefusalError(
                f"Weight noise cannot train under {name}, as {reason}; {_WHAT_WORKS}."
            )
    mesh = getattr(strategy, "device_mesh", None)
    if is_a(strategy, "ModelParallelStrategy") and mesh and mesh["tensor_parallel"].size() > 1:
        raise RefusalError(
            "Weight noise cannot train under tensor parallelism, as copies of a weight would get "
            f"different noise and drift apart; {_WHAT_WORKS}."
        )


def check_optimizers(trainer: Trainer) -> None:
    for optimizer in trainer.optimizers:
        if getattr(optimizer, "is_second_order", False):
            raise RefusalError(
                f"Weight noise cannot train with {type(optimizer).__name__}, which "
                "differentiates the gradient after the weights have changed back; use a "
                "first-order optimiser."
            )
    if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
        raise RefusalError(
            "Weight noise cannot train with LBFGS, which evaluates the loss many times for one "
            "draw; use an optimiser that evaluates it once a step, such as SGD or Adam."
        )


def runs_own_code(trainer: Trainer, *hooks: str) -> bool:
    """Whether the user's module or callbacks have code in one of those hooks."""
    owners = [trainer.lightning_module, *callbacks_of(trainer)]
    homes = (getattr(getattr(o, hook, None), "__module__", None) for o in owners for hook in hooks)
    return any(home and not home.startswith(_LIBRARIES) for home in homes)


def own_methods(optimizer: Optimizer) -> Iterator[str]:
    """Yield the public methods that are not torch's: any of them may write to the weights."""
    for name in dir(type(optimizer)):
        if not name.startswith("_") and (name == "step" or not hasattr(Optimizer, name)):
            method = inspect.getattr_static(type(optimizer), name)
            if inspect.isfunction(method) and not method.__module__.startswith(_FRAMEWORKS):
                yield name


class Watch:
    """Warns, once each, of trouble that shows only while a fit runs.

    Attributes:
        awaits_gradients: Some weight has had no gradient yet, and we have not said so.
    """

    def __init__(self, trainer: Trainer, step: Step) -> None:
        self._step, parameters = step, trainer.lightning_module.parameters()
        wrapped = is_a(trainer.strategy, "DDPStrategy") and trainer.world_size > 1
        self._unreduced = {id(p) for p in parameters if wrapped and not p.requires_grad}
        self._without_gradient: list[Slot] = []
        self._steps, self.awaits_gradients = 0, True
        self._said: set[str] = set()

    def _say(self, topic: str, message: str, category: type[Warning] = UserWarning) -> None:
        if topic not in self._said:
            self._said.add(topic)
            rank_zero_warn(message, category=category)

    def _trained(self) -> list[Slot]:
        return [weight.slot for weight in self._step.engine.weights if weight.is_trained]

    def report_unfreezing(self) -> None:
        if late := _names(s for s in self._trained() if id(s.parameter) in self._unreduced):
            self._say(
                "unreduced",
                f"{late} became trainable after DDP wrapped the model, so gradients, μ and σ there "
                "differ between processes; unfreeze before the fit, or start a new one.",
            )

    def before_optimizer(self) -> None:
        if self._step.noisy:
            slots = self._without_gradient if self._steps else self._trained()
            self._without_gradient = [slot for slot in slots if slot.parameter.grad is None]
            self._steps += 1
            if self._steps == _PATIENCE_STEPS or not self._without_gradient:
                self.report_missing_gradients()

    def end_epoch(self, trainer: Trainer) -> None:
        if self._step.noisy and self._step.rule.follows_steps() and not self._step.cadence.steps:
            self._say(
                "no step",
                "The weight noise is bounded by the optimiser's last step, and no Optimizer.step "
                "has run inside training_step, so that bound is 0; step there, or set "
                "max_ratio=None.",
            )
        done, expected = batches_done_in_epoch(trainer), trainer.num_training_batches
        stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if (
            self._step.noisy
            and self._step.cadence.per_epoch
            and 0 < done < expected
            and not stopping
        ):
            self._say(
                "short epoch",
                f"The epoch ended after {done} of its {expected} batches, before all of the weight "
                "noise's updates_per_epoch were made; give every_n_steps, or set "
                "limit_train_batches.",
                PossibleUserWarning,
            )

    def report_missing_gradients(self) -> None:
        if self._steps and (names := _names(self._without_gradient)):
            self._say(
                "gradient",
                f"The weight noise reaches {names}, which got no gradient in {self._steps} steps; "
                "freeze what is not trained, or name it in exclude.",
            )
        self._without_gradient, self.awaits_gradients = [], False

    def judge_noise(self, ratio: float) -> None:
        rule, progress = self._step.rule, self._step.engine.clock.progress
        if ratio > _SWAMPING_RATIO:
            self._say(
                "swamps",
                f"The weight noise swamps the weights (rms σ is {ratio:.2g} times rms μ); "
                f"lower {rule.remedy}.",
                PossibleUserWarning,
            )
        elif 0 < ratio < _NEGLIGIBLE_RATIO and rule.drains and (progress or 0) < 0.5:
            self._say(
                "drained",
                f"The weight noise has drained to {ratio:.1e} of the weights with most of the run "
                "ahead, so it does next to nothing from here; set noise_ratio to make it last.",
                PossibleUserWarning,
            )


def _names(slots: Iterable[Slot]) -> str:
    return some_names(sorted(repr(slot.name) for slot in slots))
