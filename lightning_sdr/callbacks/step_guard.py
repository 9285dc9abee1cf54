"""Maps Lightning's hooks, and any optimiser's calls, onto the step."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from typing_extensions import override

from lightning_sdr import _patches
from lightning_sdr.callbacks import checks, internals
from lightning_sdr.callbacks.base import PortableCallback
from lightning_sdr.noise.engine import Ids, parameter_ids
from lightning_sdr.noise.step import Step
from lightning_sdr.noise.writers.pausing import pause

_AFTER_BACKWARD = (
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class _Stepper:
    """An optimiser. One inside a wrapper has the wrapper's `index`; an uncounted one has none."""

    optimizer: Optimizer
    index: int | None
    ids: Ids


class StepGuard(PortableCallback):
    """Stands first among the Trainer's callbacks while it trains, so that none reads a draw.

    Whatever runs before `training_step` sees μ, and so does every method of an optimiser, apart
    from the closure that it is given. So their writes are kept, and are free of noise.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._automatic = trainer.lightning_module.automatic_optimization
        self._shields_zero_grad = checks.runs_own_code(trainer, "on_before_zero_grad")
        self._own_code_follows = checks.runs_own_code(trainer, *_AFTER_BACKWARD)
        self._steps: dict[Step, checks.Watch] = {}
        self._wrapped: list[Optimizer] = []
        self._unlisted: dict[int, int] = {}
        self._running: list[_Stepper] = []
        self._counted: set[int | None] = set()
        self._resumes: list[Callable[[], None]] = []
        self._steps_ended = self._batch_index = 0
        self._in_batch = self._begun = False
        self._undo = ExitStack()
        self._unwrap = self._undo.enter_context(ExitStack())
        _patches.wrap(self._undo, trainer.strategy, "training_step", self._training_step)
        # Global hooks, as a raw, replaced, wrapped or private optimiser fires none of Lightning's.
        self._undo.enter_context(register_optimizer_step_pre_hook(self._on_step))
        self._undo.enter_context(register_optimizer_step_post_hook(self._on_step_end))
        # A new list, as the Trainer is looping over the old one.
        internals.set_callbacks(trainer, [self, *internals.callbacks_of(trainer)])

    @classmethod
    def of(cls, trainer: Trainer) -> "StepGuard":
        guards = [each for each in internals.callbacks_of(trainer) if isinstance(each, cls)]
        return guards[0] if guards else cls(trainer)

    def join(self, step: Step, watch: checks.Watch) -> None:
        self._steps[step] = watch

    def leave(self, step: Step) -> None:
        del self._steps[step]
        if not self._steps:
            self._undo.close()
            internals.remove_callback(self._trainer, self)

    def _training_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._wrap_optimizers()
        trainer, index = self._trainer, self._batch_index
        # The learning-rate finder runs batches of its own, with all callbacks taken out.
        for step in self._steps if self._in_batch else ():
            if not self._begun:  # Only now is it sure that the batch runs.
                # These counters also repeat a batch's draw when a save fell inside that batch.
                key = (trainer.current_epoch, index, step.cadence.steps)
                # SWA's last epoch only measures BatchNorm's statistics, which belong to μ.
                trains = not internals.skips_backward(trainer)
                position = internals.position_of(trainer, index)
                logs = internals.is_logging_step(trainer)
                step.begin_batch(position, *key, trains=trains, logs=logs)
            step.draw()
        self._begun = True
        return method(*args, **kwargs)

    def _wrap_optimizers(self) -> None:
        raw = self._trainer.optimizers
        if raw != self._wrapped:
            self._unwrap.close()
            self._wrapped = list(raw)
            pairs = zip(internals.optimizer_wrappers(self._trainer), raw, strict=False)
            for owner, optimizer in [*zip(raw, raw, strict=True), *pairs]:
                for name in checks.own_methods(owner):
                    around = partial(self._at_means, optimizer, name)
                    _patches.wrap(self._unwrap, owner, name, around)

    def _identify(self, optimizer: Optimizer) -> _Stepper:
        listed = self._trainer.optimizers
        if any(optimizer is each for each in listed):
            ids = None if self._automatic else parameter_ids(optimizer)
            return _Stepper(optimizer, listed.index(optimizer), ids)
        ids = parameter_ids(optimizer)
        for index, each in enumerate(listed):
            if not ids.isdisjoint(parameter_ids(each)):
                return _Stepper(optimizer, index, ids)
        if self._automatic or not any(step.engine.perturbs_any(ids) for step in self._steps):
            return _Stepper(optimizer, None, ids)
        number = self._unlisted.setdefault(min(ids), len(self._unlisted))
        return _Stepper(optimizer, len(listed) + number, ids)

    def _count(self, stepper: _Stepper, scale: float | Tensor) -> None:
        if stepper.index is not None and stepper.index not in self._counted:
            self._counted.add(stepper.index)
            for step, watch in self._steps.items():
                if watch.awaits_gradients:
                    watch.before_optimizer()
                step.before_optimizer(stepper.index, stepper.ids, scale)

    def _gradients_ready(self, stepper: _Stepper) -> None:
        for step in self._steps:
            step.end_draw(stepper.ids)
        if not self._automatic:
            # GradScaler leaves the scale here for a fused optimiser.
            scale = getattr(stepper.optimizer, "grad_scale", None)
            self._count(stepper, 1.0 if scale is None else scale)

    def _begin_step(
        self, stepper: _Stepper, arguments: _Arguments, resumes: list[Callable[[], None]]
    ) -> _Arguments:
        """Return the arguments of `step`, with its closure made to run at the draw."""
        args, kwargs = arguments
        closure = args[0] if args else kwargs.get("closure")
        if not callable(closure):
            self._gradients_ready(stepper)
            return arguments

        def at_the_draw(*given: Any, **named: Any) -> Any:
            for resume in () if internals.does_nothing(closure) else resumes:
                resume()
            loss = closure(*given, **named)
            self._gradients_ready(stepper)
            return loss

        return (
            ((at_the_draw, *args[1:]), kwargs) if args else ((), kwargs | {"closure": at_the_draw})
        )

    def _end_call(self, *, stepped: bool) -> None:
        index = self._running.pop().index
        self._steps_ended += stepped
        if stepped and all(outer.index != index for outer in self._running):
            self._counted.discard(index)

    def _on_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if not self._in_batch:
            return None
        self._running.append(stepper := self._identify(optimizer))
        rest, kwargs = self._begin_step(stepper, (args[1:], kwargs), [])
        return (args[0], *rest), kwargs

    def _on_step_end(self, optimizer: Optimizer, *_: object) -> None:
        if self._running and self._running[-1].optimizer is optimizer:
            self._end_call(stepped=True)

    def _at_means(
        self, optimizer: Optimizer, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run a method that torch does not know, such as SAM's `first_step`, at μ."""
        if not self._in_batch:
            with next(iter(self._steps)).exact():  # A validation may hold the rounded weights.
                return method(*args, **kwargs)
        stepper, steps_ended = self._identify(optimizer), self._steps_ended
        resumes = [pause(step.engine, stepper.ids) for step in self._steps]
        self._running.append(stepper)
        if name == "step":
            args, kwargs = self._begin_step(stepper, (args, kwargs), resumes)
        try:
            return method(*args, **kwargs)
        finally:
            stepped = name == "step" or self._steps_ended > steps_ended
            self._end_call(stepped=stepped)
            for resume in () if stepped else resumes:
                resume()

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._end_batch()
        self._wrap_optimizers()
        self._batch_index, self._in_batch, self._begun = batch_idx, True, False

    @override
    def on_before_zero_grad(self, *_: Any, **__: Any) -> None:
        # It runs between forward and backward, and is where people update a teacher.
        if self._shields_zero_grad and self._automatic:
            self._resumes = [pause(step.engine, None) for step in self._steps]

    @override
    def on_before_backward(self, *_: Any, **__: Any) -> None:
        while self._resumes:
            self._resumes.pop()()

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Manual optimisation may backpropagate through the same draw again.
        if self._automatic:
            self._end_unchanged_draws(None)

    def _end_unchanged_draws(self, ids: Ids) -> None:
        # Whoever changed the draw, as adversarial training does, may take that back in a hook.
        for step in self._steps:
            if not (self._own_code_follows and step.engine.is_changed(ids)):
                step.engine.restore(ids)

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        stepper = self._identify(optimizer)
        self._end_unchanged_draws(stepper.ids)
        self._count(stepper, internals.scale_left_in_gradients(trainer, optimizer))

    def _end_batch(self, *_: Any, **__: Any) -> None:
        if self._in_batch:
            self._in_batch, self._running, self._counted, self._resumes = False, [], set(), []
            with ExitStack() as each_even_after_an_error:
                for step in self._steps:
                    each_even_after_an_error.callback(step.end_batch)

    def _leave_batches(self, *_: Any, **__: Any) -> None:
        self._end_batch()
        for step in self._steps:
            step.refuse_written_back(final=True)

    on_train_batch_end = on_exception = _end_batch
    on_validation_start = on_train_epoch_end = on_train_end = _leave_batches
