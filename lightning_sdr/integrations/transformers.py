"""Any rule for perturbing weights, as a callback of Hugging Face's `Trainer`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from typing_extensions import override

from lightning_sdr._docs import inherit_arguments
from lightning_sdr._errors import RefusalError
from lightning_sdr.callbacks.shared import NoiseCallback
from lightning_sdr.integrations import _transformers_run as run
from lightning_sdr.noise.cadence import Cadence
from lightning_sdr.noise.model.selection import unwrapped
from lightning_sdr.noise.shipping import as_shipped, end_run
from lightning_sdr.noise.step import Step

__all__ = ["WeightNoiseCallback"]

_Method = Callable[..., Any]
_EVALUATIONS = ("evaluate", "predict", "prediction_step")


@inherit_arguments
@dataclass(eq=False, repr=False)
class WeightNoiseCallback(NoiseCallback, TrainerCallback):  # type: ignore[misc]
    """Trains at the weights that `rule` draws. The optimiser moves the exact ones.

    The default `seed` is the Trainer's, and `name` is part of a file's name.

    The Trainer has no event for an exception or for the start of an evaluation, so this wraps those
    methods of that one Trainer. After `add_callback`, evaluating before `train` is therefore an
    error. `remove_callback` switches it all off.
    """

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is not None and not self.name.replace("-", "_").isidentifier():
            raise RefusalError(
                f"name must be a word of letters, digits, - and _, got {self.name!r}."
            )
        self._file_name = self._named("weight_noise").replace("/", "-") + ".pt"
        self._length: run.Length | None = None
        self._in_window = 0
        self._is_shipped = False
        self._wrapped: object = None

    def _attach(self, trainer: Any) -> None:
        """The Trainer has no event for an exception, or for the start of an evaluation."""
        attached = vars(trainer).setdefault("_weight_noise_callbacks", [])
        if self not in attached:
            attached.append(self)
            wrappers = {"training_step": self._training_step, "log": self._log}
            wrappers |= {
                run.SAVES_TRAINING_STATE: self._save,
                "save_model": self._save_model,
                "evaluation_loop": self._evaluation_loop,
            }
            wrappers |= dict.fromkeys(_EVALUATIONS, self._evaluate)
            # Other callbacks may swap their own weights back in there.
            around_events = dict.fromkeys(("on_evaluate", "on_predict"), self._at_means)
            for owner, some in ((trainer, wrappers), (trainer.callback_handler, around_events)):
                for name, around in some.items():
                    method = getattr(owner, name)
                    wrapper = partial(self._unless_removed, around, trainer, method)
                    setattr(owner, name, update_wrapper(wrapper, method))

    def _unless_removed(
        self, around: _Method, trainer: Any, method: _Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self in trainer.callback_handler.callbacks:
            return around(trainer, method, *args, **kwargs)
        return method(*args, **kwargs)

    def _others(self, trainer: Any) -> "list[WeightNoiseCallback]":
        """Return the Trainer's other callbacks of this kind, with all of them on its model."""
        model = unwrapped(trainer.model)
        ours = [c for c in trainer.callback_handler.callbacks if isinstance(c, WeightNoiseCallback)]
        for callback in ours:
            if callback._step.model is not model:
                callback._step.attach(model, trainer.args.seed)
        return [callback for callback in ours if callback is not self]

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self._attach(run.calling_trainer()[0])

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer, resumed = run.calling_trainer()
        run.check_supported(trainer)
        self._step.attach(unwrapped(trainer.model), args.seed)
        others = self._others(trainer)
        if any(other.name == self.name for other in others):
            raise RefusalError("Two WeightNoiseCallbacks would share one file; give one a name.")
        self._attach(trainer)
        if state.global_step and resumed:
            self._load(Path(resumed, self._file_name))
        self._length, self._in_window = run.Length(trainer, given["train_dataloader"]), 0
        position = self._length.position(state.global_step, 0)
        self._step.begin_run(position, [state.global_step], [other._step for other in others])

    def _load(self, path: Path) -> None:
        saved = torch.load(path, "cpu", weights_only=True) if path.exists() else None
        if not self._step.load_state_dict(saved) and self.rule.uses("initial_state"):
            warnings.warn(f"{path} holds no state of this rule, which starts fresh.", stacklevel=2)
        if saved is not None and not self._step.ships_as(saved):
            self._step.load_exact()

    def _steps(self, trainer: Any) -> list[Step]:
        return [self._step, *(other._step for other in self._others(trainer))]

    @contextmanager
    def _as_shipped(self, trainer: Any, *, in_state_dict: bool = False) -> Iterator[None]:
        """One callback does this for all, whose wrappers then find it done."""
        callbacks = [self, *self._others(trainer)]
        before = [callback._is_shipped for callback in callbacks]
        try:
            for callback in callbacks:
                callback._is_shipped = True
            with as_shipped(self._steps(trainer), in_state_dict=in_state_dict):
                yield
        finally:
            for callback, was_shipped in zip(callbacks, before, strict=True):
                callback._is_shipped = was_shipped

    def _save_model(self, trainer: Any, method: _Method, *args: Any, **kwargs: Any) -> None:
        with self.exact(), self._as_shipped(trainer, in_state_dict=True):
            method(*args, **kwargs)
        # Such a checkpoint has no state of the training, and so would lose the exact weights.
        if args and trainer.args.save_only_model and self._step.rounds_evaluation and self._length:
            self._save(trainer, lambda _: None, args[0])

    def _save(self, trainer: Any, method: _Method, output_dir: str) -> None:
        method(output_dir)
        if trainer.args.should_save:
            torch.save(self._step.state_dict(), Path(output_dir, self._file_name))

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._length is None:
            raise RefusalError(
                "This callback was added during training; add it before `train`, and give it "
                "start_step to begin later."
            )

    def _training_step(self, trainer: Any, method: _Method, *args: Any, **kwargs: Any) -> Any:
        if self._length is None:
            return method(*args, **kwargs)
        self._wrapped = trainer.model_wrapped
        step, key = self._step, (trainer.state.global_step, self._in_window)
        logs = (trainer.state.global_step + 1) % max(1, trainer.state.logging_steps) == 0
        step.begin_batch(self._length.position(*key), *key, logs=logs)
        run.set_optimizer_mode(trainer, "train")
        try:
            step.draw()
            loss = method(*args, **kwargs)
        finally:
            step.end_batch()
        self._in_window += 1
        # Here, as the Trainer clips the gradients before it tells any callback.
        if trainer.accelerator.sync_gradients:
            step.before_optimizer(0, None, run.loss_scale(trainer))
        return loss

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._in_window = 0
        self._step.end_batch()
        self._step.reconcile(self._wrapped, waits_anyway=True)

    def _at_means(self, trainer: Any, method: _Method, *args: Any, **kwargs: Any) -> Any:
        with self.exact():
            return method(*args, **kwargs)

    def _evaluation_loop(self, trainer: Any, method: _Method, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_shipped and self._step.engine.is_changed(None)):
            return self._evaluate(trainer, method, *args, **kwargs)
        # A subclass's `evaluate` has swapped in other weights, such as an average.
        (inner := Step(self._step.selection, Cadence())).attach(self._step.engine.model, 0)
        with inner.holding(None):
            return method(*args, **kwargs)

    def _evaluate(self, trainer: Any, method: _Method, *args: Any, **kwargs: Any) -> Any:
        others, step = self._others(trainer), self._step
        if self._is_shipped or not step.changes_what_ships or step.engine.held:
            return method(*args, **kwargs)
        step.selection.check_disjoint(
            step.engine.refresh(), (o._step.engine.refresh() for o in others)
        )
        run.set_optimizer_mode(trainer, "eval")
        with self._as_shipped(trainer):
            return method(*args, **kwargs)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._step.rounds_evaluation and not self._is_shipped:
            trainer = run.calling_trainer()[0]
            if self not in getattr(trainer, "_weight_noise_callbacks", ()):
                self._attach(trainer)
                raise RefusalError(
                    "This evaluation began at the exact weights, as the Trainer does not tell a "
                    "callback that it was added. Give it in Trainer(callbacks=...), or evaluate "
                    "again now."
                )

    def _log(
        self, trainer: Any, method: _Method, logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if self._step.noisy and "loss" in logs:
            prefix = self._named("weight_noise")
            logs.update({f"{prefix}/{key}": value for key, value in self.summary().items()})
        method(logs, *args, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, self._length = run.calling_trainer()[0], None
        # The best model, which the Trainer has just loaded, was saved as it was evaluated.
        best = state.best_model_checkpoint if args.load_best_model_at_end else None
        if best and (path := Path(best, self._file_name)).exists():
            self._step.exact_weights = torch.load(path, "cpu", weights_only=True).get("exact", {})
        if all(other._length is None for other in self._others(trainer)):
            end_run(self._steps(trainer), self._wrapped, measure=not best)
