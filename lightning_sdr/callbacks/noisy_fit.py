"""What one callback does in each batch of one fit."""

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_sdr._names import is_a
from lightning_sdr.callbacks import checks, internals
from lightning_sdr.callbacks.cadence import Cadence
from lightning_sdr.callbacks.position import Position, run_length
from lightning_sdr.callbacks.statistics import Statistics
from lightning_sdr.callbacks.step_guard import Client, StepGuard
from lightning_sdr.noise import rule_calls
from lightning_sdr.noise.engine import Engine, Ids
from lightning_sdr.noise.leaks import DerivedWeights


class NoisyFit:
    """Lives from the start of training to its end. `noisy` is true of the latest batch."""

    def __init__(
        self,
        trainer: Trainer,
        engine: Engine,
        cadence: Cadence,
        statistics: Statistics,
        watch: checks.Watch,
    ) -> None:
        self._trainer, self._engine, self._cadence = trainer, engine, cadence
        self._statistics, self.watch = statistics, watch
        self.noisy = self._ever_noisy = False
        self._key: tuple[int, ...] = ()
        self._next_batch: int | None = None
        self._trained_to = 0
        self._stepped: list[Ids] = []
        position = Position.of(trainer, internals.batches_done_in_epoch(trainer))
        engine.rule.begin(run_length(trainer, position))
        engine.clock.epochs, engine.clock.progress = trainer.current_epoch, position.progress
        engine.writers.watchful = checks.others_may_undo_writes(trainer)
        engine.writers.may_wait = True
        statistics.begin_run(engine.model, position)
        client = Client(engine, self._draw, self._before_step, self._end_batch)
        self._leave = StepGuard.join(trainer, client)

    def begin_batch(self, batch_index: int) -> None:
        self._cadence.begin_batch(batch_index)
        self._next_batch = batch_index
        if batch_index == 0:  # Between epochs is when people mask or prune.
            self._engine.audit_next_draw()

    def _plan_batch(self, batch_index: int) -> None:
        trainer, clock, rule = self._trainer, self._engine.clock, self._engine.rule
        position = Position.of(trainer, batch_index)
        clock.step, clock.epochs = self._cadence.steps, position.epochs
        clock.progress, clock.repeats = position.progress, self._cadence.repeats
        # These counters also repeat a batch's draw when a save fell inside that batch.
        self._key = (trainer.current_epoch, batch_index, clock.step)
        self._trained_to = batch_index + 1
        # SWA's last epoch has no backward: it measures BatchNorm statistics, which belong to μ.
        started = self._cadence.started and not internals.skips_backward(trainer)
        self.noisy = self._statistics.begin_batch(rule, clock, position, started=started)
        self._ever_noisy |= self.noisy

    def _draw(self) -> None:
        # Only now is it sure that the batch runs. An optimiser such as SAM runs it twice.
        if self._next_batch is not None:
            self._plan_batch(self._next_batch)
            self._next_batch = None
        if self.noisy:
            self._engine.draw(*self._key)
            self.watch.after_draw(self._engine.banks)

    def _before_step(self, index: int, ids: Ids, scale: float | Tensor) -> None:
        due = self._cadence.count_step(self._trainer, index)
        if self._cadence.started:
            self._stepped.append(ids)
        if self.noisy:
            self.watch.before_step()
            parts = self._engine.parts(ids)
            rule_calls.correct_gradients(parts)
            if due:
                rule_calls.update(parts, scale)

    def _end_batch(self) -> None:
        self._statistics.end_batch()
        stepped, self._stepped = self._stepped, []
        if stepped and self._engine.rule.uses("after_step"):
            self._engine.refresh()
            ids = None if None in stepped else {key for some in stepped for key in some or ()}
            rule_calls.after_step(self._engine.parts(ids))

    def end_epoch(self) -> None:
        trainer = self._trainer
        done, self._trained_to = self._trained_to, 0
        stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        short = self._cadence.misses_updates(done, trainer.num_training_batches)
        if self.noisy and done and short and not stopping:
            self.watch.short_epoch(done, int(trainer.num_training_batches))

    def finish(self) -> None:
        DerivedWeights(self._engine.model).refresh()
        self.watch.report_missing_gradients()
        if self._ever_noisy and self._engine.rule.distorts_statistics:
            averaged = any(
                is_a(c, "WeightAveraging") for c in internals.callbacks_of(self._trainer)
            )
            replaced = "weight averaging replaces them with its own"
            self._statistics.warn_if_distorted(replaced if averaged else None)

    def close(self) -> None:
        self._leave()
        self._engine.release()
