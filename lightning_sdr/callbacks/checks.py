"""What weight noise refuses before the first step, and what it warns of once."""

from collections.abc import Iterable, Iterator, Sequence

from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.optim import LBFGS

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a, some_names
from lightning_sdr.callbacks.internals import callbacks_of
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.selection import Slot

_WHAT_WORKS = (
    "use one device, 'ddp', 'ddp_spawn', or FSDP2 through "
    "ModelParallelStrategy(tensor_parallel_size=1)"
)
_REFUSED_STRATEGIES = {
    "FSDPStrategy": "it flattens the parameters",
    "XLAFSDPStrategy": "it flattens the parameters",
    "DeepSpeedStrategy": "it hides the gradients",
}
_AFTER_BACKWARD = (
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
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


def check_disjoint(ours: Sequence[Slot], theirs: Sequence[Slot]) -> None:
    taken = {id(slot.parameter) for slot in theirs}
    for slot in ours:
        if id(slot.parameter) in taken:
            raise RefusalError(
                f"Two weight-noise callbacks both select {slot.name!r}; give them include or "
                "exclude globs that do not overlap."
            )


def _overriders(trainer: Trainer, hook: str) -> Iterator[object]:
    """Yield the module and the callbacks that have code of their own in that hook."""
    for owner in [trainer.lightning_module, *callbacks_of(trainer)]:
        home = getattr(getattr(owner, hook, None), "__module__", None) or "lightning."
        if not home.startswith(("lightning.", "pytorch_lightning.", "lightning_sdr.")):
            yield owner


def _runs_own_code(trainer: Trainer, hooks: Iterable[str]) -> bool:
    manual = not trainer.lightning_module.automatic_optimization
    return manual or any(True for hook in hooks for _ in _overriders(trainer, hook))


def code_follows_steps(trainer: Trainer) -> bool:
    """Whether the user's code goes on after an optimiser's step, within the batch."""
    return _runs_own_code(trainer, ["optimizer_step"])


def others_may_undo_writes(trainer: Trainer) -> bool:
    """Whether code runs after backward that could put back weights it saved during the draw."""
    return _runs_own_code(trainer, _AFTER_BACKWARD)


def warn_of_zero_grad_hooks(trainer: Trainer) -> None:
    if trainer.lightning_module.automatic_optimization:
        for owner in _overriders(trainer, "on_before_zero_grad"):
            rank_zero_warn(
                f"{type(owner).__name__}.on_before_zero_grad runs before backward, so it sees "
                "the weight noise; update a teacher or an average in on_train_batch_end."
            )


class Watch:
    """Warns, once each, of trouble that shows only while a fit runs."""

    def __init__(self, trainer: Trainer, model: nn.Module) -> None:
        wrapped = is_a(trainer.strategy, "DDPStrategy") and trainer.world_size > 1
        self._unreduced = {id(p) for p in model.parameters() if wrapped and not p.requires_grad}
        self._banks: Sequence[Bank] | None = None
        self._without_gradient: list[Slot] = []
        self._steps = 0
        self._said: set[str] = set()

    def _say(self, topic: str, message: str, category: type[Warning] = UserWarning) -> None:
        if topic not in self._said:
            self._said.add(topic)
            rank_zero_warn(message, category=category)

    def after_draw(self, banks: Sequence[Bank]) -> None:
        if banks is self._banks:
            return
        slots = [slot for bank in banks for slot in bank.slots]
        if self._banks is None:
            self._without_gradient = [slot for slot in slots if slot.parameter.requires_grad]
        self._banks = banks
        trained = (slot for slot in slots if slot.parameter.requires_grad)
        if late := _names(slot for slot in trained if id(slot.parameter) in self._unreduced):
            self._say(
                "unreduced",
                f"{late} became trainable after DDP wrapped the model, so gradients, μ and σ there "
                "differ between processes; unfreeze before the fit, or start a new one.",
            )

    def before_step(self) -> None:
        if self._without_gradient:
            self._without_gradient = [s for s in self._without_gradient if s.parameter.grad is None]
            self._steps += 1
            if self._steps == _PATIENCE_STEPS:
                self.report_missing_gradients()

    def short_epoch(self, done: int, expected: int) -> None:
        self._say(
            "short epoch",
            f"The epoch ended after {done} of its {expected} batches, before all of the weight "
            "noise's updates_per_epoch were made; give every_n_steps, or set limit_train_batches.",
            PossibleUserWarning,
        )

    def report_missing_gradients(self) -> None:
        if self._steps and (names := _names(self._without_gradient)):
            self._say(
                "gradient",
                f"The weight noise reaches {names}, which got no gradient in {self._steps} steps; "
                "freeze what is not trained, or name it in exclude.",
            )
        self._without_gradient = []

    def judge_noise(self, rule: NoiseRule, ratio: float, progress: float | None) -> None:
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
