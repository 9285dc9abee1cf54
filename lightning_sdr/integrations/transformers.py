"""Any rule for perturbing weights, as a callback of Hugging Face's `Trainer`."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from typing_extensions import override

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed
from lightning_sdr.callbacks.access import NoiseAccess
from lightning_sdr.callbacks.statistics import SETTLE_BATCHES, Statistics
from lightning_sdr.integrations import _transformers_run as run
from lightning_sdr.noise import rule_calls
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.schedule import Schedule
from lightning_sdr.noise.selection import Selection
from lightning_sdr.noise.weight_noise import unwrapped

__all__ = ["WeightNoiseCallback"]

_Method = Callable[..., Any]


class WeightNoiseCallback(NoiseAccess, TrainerCallback):  # type: ignore[misc]
    """Trains at the weights that `rule` draws. The optimiser and saved models see the exact ones.

    The arguments are those of `lightning_sdr.WeightNoiseCallback`. The default `seed` is the
    Trainer's, and `name` is part of a file's name.
    """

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
    ) -> None:
        self._selection = Selection(rule, include, exclude, frozen)
        self._schedule = Schedule(
            updates_per_epoch, every_n_steps, start_step, rule.updates_per_epoch
        )
        self._statistics = Statistics(settle_batches)
        self._evaluate_rounded = evaluate_rounded
        self._seed = None if seed is None else check_integer("seed", seed, 0)
        if name is not None and not name.replace("-", "_").isidentifier():
            raise RefusalError(f"name must be a word of letters, digits, - and _, got {name!r}.")
        self._name = name
        self._engine: Engine | None = None
        self._batch_in_window = 0
        self._noisy = False

    @property
    @override
    def _noise(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("This callback has no σ and no model, as no Trainer has run it.")
        return self._engine

    @property
    def _file_name(self) -> str:
        return "weight_noise.pt" if self._name is None else f"weight_noise-{self._name}.pt"

    def _engine_for(self, trainer: Any, *, fresh: bool = False) -> Engine:
        model = unwrapped(trainer.model)
        if fresh or self._engine is None or self._engine.model is not model:
            seed = trainer.args.seed if self._seed is None else self._seed
            seed = seed if self._name is None else derive_seed(seed, self._name)
            self._engine = Engine(model, self._selection, seed)
        return self._engine

    def _attach(self, trainer: Any) -> None:
        attached = vars(trainer).setdefault("_weight_noise_callbacks", [])
        if self not in attached:
            attached.append(self)
            self._wrap(trainer, "training_step", self._training_step)
            self._wrap(trainer, "prediction_step", self._prediction_step)
            self._wrap(trainer, "log", self._log)
            self._wrap(trainer, run.SAVES_TRAINING_STATE, self._save)

    def _wrap(self, trainer: Any, name: str, around: _Method) -> None:
        method = getattr(trainer, name)
        setattr(trainer, name, partial(self._unless_removed, around, trainer, method))

    def _unless_removed(
        self, around: _Method, trainer: Any, method: _Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self in trainer.callback_handler.callbacks:
            return around(trainer, method, *args, **kwargs)
        return method(*args, **kwargs)

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self._attach(run.calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer = run.calling_trainer()
        run.check_supported(trainer)
        ours = [c for c in trainer.callback_handler.callbacks if isinstance(c, WeightNoiseCallback)]
        if sum(other._name == self._name for other in ours) > 1:
            raise RefusalError(
                "Two WeightNoiseCallbacks would share one saved file; give one a name."
            )
        self._attach(trainer)
        self._length = run.Length(trainer, given["train_dataloader"])
        self._schedule.check_epoch(self._length.steps_per_epoch)
        engine = self._engine_for(trainer, fresh=True)
        engine.select()
        engine.writers.may_wait, self._batch_in_window = True, 0
        if state.global_step and (folder := run.resumed_folder()):
            self._load(Path(folder, self._file_name))
        if state.is_world_process_zero:
            self._selection.warn_of_gaps(engine.model)
        self.rule.begin(self._length.as_rules_see_it())
        self._statistics.begin_run(engine.model, self._length.position(state.global_step, 0))

    def _load(self, path: Path) -> None:
        saved = torch.load(path, "cpu", weights_only=True) if path.exists() else None
        if saved and saved["rule"]["name"] == self.rule.describe()["name"]:
            self._noise.load_state_dict(saved)
            self._statistics.load_state_dict(saved)
        elif self.rule.uses("initial_state"):
            warnings.warn(f"{path} holds no state of this rule, which starts fresh.", stacklevel=2)

    def _save(self, trainer: Any, method: _Method, output_dir: str) -> None:
        method(output_dir)
        if trainer.args.should_save:
            saved = self._noise.state_dict() | self._statistics.state_dict()
            torch.save(saved | {"rule": self.rule.describe()}, Path(output_dir, self._file_name))

    def _plan_batch(self, step: int) -> None:
        position, clock = self._length.position(step, self._batch_in_window), self._noise.clock
        clock.step, clock.epochs, clock.progress = step, position.epochs, position.progress
        started = step >= self._schedule.start_step
        self._noisy = self._statistics.begin_batch(self.rule, clock, position, started=started)

    def _training_step(self, trainer: Any, method: _Method, *args: Any, **kwargs: Any) -> Any:
        engine, step = self._noise, trainer.state.global_step
        self._plan_batch(step)
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()  # A schedule-free one moves the weights, so before the draw.
        try:
            if self._noisy:
                engine.draw(step, self._batch_in_window)
            loss = method(*args, **kwargs)
        finally:
            engine.conclude()
            self._statistics.end_batch()
        self._batch_in_window += 1
        # Here, as the Trainer clips the gradients before it tells any callback.
        if self._noisy and trainer.accelerator.sync_gradients:
            rule_calls.correct_gradients(engine.parts())
            per_epoch = self._length.steps_per_epoch
            if self._schedule.is_due(step + 1, step % per_epoch, step % per_epoch + 1, per_epoch):
                rule_calls.update(engine.parts(), run.loss_scale(trainer))
        return loss

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._batch_in_window = 0
        if state.global_step >= self._schedule.start_step and self.rule.uses("after_step"):
            self._noise.refresh()
            rule_calls.after_step(self._noise.parts())

    def _prediction_step(self, trainer: Any, method: _Method, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine_for(trainer)
        rounds = self._evaluate_rounded and self.rule.uses("deploy") and not engine.held
        with engine.deployed() if rounds else nullcontext():
            return method(*args, **kwargs)

    def _log(
        self, trainer: Any, method: _Method, logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if self._noisy and "loss" in logs:
            prefix = "weight_noise" if self._name is None else f"weight_noise/{self._name}"
            logs.update({f"{prefix}/{key}": value for key, value in self.summary().items()})
        method(logs, *args, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._noise.release()
        if self.rule.distorts_statistics and state.global_step > self._schedule.start_step:
            earlier = state.best_model_checkpoint and args.load_best_model_at_end
            self._statistics.warn_if_distorted("an earlier model was loaded" if earlier else None)
