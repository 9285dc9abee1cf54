"""One training step's life, the same under every trainer. Each maps its events onto these:

begin_run
    begin_batch, draw         μ is kept, and the parameters hold the draw
    end_draw                  μ is back, with whatever others have added to the draw
    before_optimizer          the rule sees the gradient, before any clipping
    end_batch                 the rule sees how far the optimiser has moved μ
release

Evaluations, saves and the run's end go through `shipping`.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from lightning_sdr._checks import check_integer
from lightning_sdr._seeding import derive_seed
from lightning_sdr.noise import exact, sigmas, state
from lightning_sdr.noise.batch_norm import statistics
from lightning_sdr.noise.batch_norm.calls import Measured
from lightning_sdr.noise.cadence import Cadence
from lightning_sdr.noise.context import Position
from lightning_sdr.noise.engine import Engine, Ids
from lightning_sdr.noise.model.selection import Selection
from lightning_sdr.noise.writers import pausing, replicas, written_back

# In these, and in the steps that log, we look whether the draw has been written back over μ.
FIRST_STEPS = 5
# The exact weights of each model that was left rounded, by the callback's name. They belong to the
# model, as `configure_callbacks` makes a new callback for every fit and test.
_LEFT_ROUNDED: WeakKeyDictionary[nn.Module, dict[str | None, Mapping[str, Tensor]]]
_LEFT_ROUNDED = WeakKeyDictionary()


class Step:
    """All that one callback, or one `WeightNoise`, knows and does.

    Attributes:
        noisy: Whether the latest batch got a draw.
        others: The steps of the other callbacks on the same model.
        exact_weights: μ by name, while the model holds the rounded weights outside a run.
    """

    def __init__(
        self,
        selection: Selection,
        cadence: Cadence,
        *,
        settle_batches: int | None = None,
        evaluate_rounded: bool = False,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        """With `settle_batches=0`, BatchNorm is left alone. A plain loop passes None: it measures
        the statistics, but cannot count the batches to a run's end.
        """
        self.selection, self.rule, self.cadence = selection, selection.rule, cadence
        self.norms = statistics.RunningStatistics(0 if settle_batches is None else settle_batches)
        self.rounds_evaluation = evaluate_rounded and self.rule.uses("deploy")
        shifts_statistics = self.rule.distorts_statistics or self.rule.uses("deploy")
        self.follows_norms = shifts_statistics and settle_batches != 0
        self._seed = None if seed is None else check_integer("seed", seed, 0)
        self._name = name
        self._engine: Engine | None = None
        self.loaded: Mapping[str, Any] | None = None
        self.exact_weights: Mapping[str, Tensor] = {}
        self.others: list[Step] = []
        self._key: tuple[int | str, ...] = ()
        self._stepped: list[Ids] = []
        self._samples = self._ordinary_from = 0
        self.noisy = self.is_running = self._is_watched = self._ever_noisy = False
        self._replicas_may_differ = True

    @property
    def model(self) -> nn.Module | None:
        return None if self._engine is None else self._engine.model

    @property
    def changes_what_ships(self) -> bool:
        return self.rounds_evaluation or (self.is_running and self.norms.calls is not None)

    def attach(self, model: nn.Module, run_seed: int) -> None:
        """Start afresh on `model`, but for any state that is loaded and not used yet."""
        if self.loaded is None:
            self.load_state_dict(None)
            left = _LEFT_ROUNDED.get(model, {}) if self.rounds_evaluation else {}
            self.exact_weights = left.get(self._name, {})
        seed = run_seed if self._seed is None else self._seed
        seed = seed if self._name is None else derive_seed(seed, self._name)
        self._engine = Engine(model, self.selection, seed)

    @property
    def engine(self) -> Engine:
        """The engine, with any loaded state: that arrives before the model is on its device."""
        if self._engine is None:
            raise RuntimeError(
                "This callback has no σ and no model, as no Trainer has run it in this process; "
                "after ddp_spawn, read σ from a checkpoint's 'callbacks' entry, or round with "
                "lightning_sdr.round_weights or lightning_sdr.to_torchao."
            )
        if self.loaded is not None:
            state.load(self._engine, self.loaded)
            self.loaded = None
        return self._engine

    def begin_run(self, position: Position, steps: list[int], others: "list[Step]") -> None:
        """`steps` are each optimiser's so far, and `others` share the model."""
        self.others, engine = others, self.engine
        self.unship()
        self.cadence.begin_run(position, steps)
        self.selection.check_disjoint(engine.select(), (other.engine.select() for other in others))
        self.selection.warn_of_gaps(engine.model)
        self.rule.begin(position)
        if self.follows_norms:
            recorded = any(other.is_running and other.norms.calls for other in others)
            self.norms.begin_run(engine.model, records=not recorded)
        if not self.cadence.started:  # The first σ follows the weights, so a save must not set it.
            engine.refresh()
        self._ever_noisy, self._replicas_may_differ, self.is_running = False, True, True
        self.set_clock(position)

    def set_clock(self, position: Position) -> None:
        clock = self.engine.clock
        clock.step, clock.repeats = self.cadence.steps, self.cadence.repeats
        clock.epochs = position.epoch + position.batch / position.per_epoch
        known = math.isfinite(position.left)
        clock.progress = position.done / max(1, position.total) if known else None

    def begin_batch(
        self, position: Position, *key: int | str, trains: bool = True, logs: bool = False
    ) -> None:
        """`key` names the batch's draw, from counters that a checkpoint holds."""
        self.refuse_written_back(final=True)
        if self.exact_weights:  # The Tuner has loaded a checkpoint in the middle of the run.
            self.unship()
        self.cadence.begin_batch(position)
        self.set_clock(position)
        self._key, self.noisy = key, trains and self.cadence.started
        if self.norms.layers:
            self.norms.put_back()
            if self.noisy and self.rule.distorts_statistics:
                self.noisy = not self.norms.is_noise_free(position)
            self.norms.begin_batch(counts=self.rule.draws_as_deployed(self.engine.clock))
        if self.noisy and not self._ever_noisy:
            self._ever_noisy, self._ordinary_from = True, self.cadence.steps + FIRST_STEPS
        self._is_watched = self.noisy and (logs or self.cadence.steps < self._ordinary_from)

    def draw(self) -> None:
        """An optimiser such as SAM runs a batch twice, and gets the same ε again."""
        self.engine.restore()
        if self.noisy:
            self.engine.draw(*self._key)

    def end_draw(self, ids: Ids = None) -> None:
        self.refuse_written_back()
        self.engine.restore(ids)

    def before_optimizer(self, index: int, ids: Ids, scale: float | Tensor) -> None:
        """Call it once for each step of the optimiser `index`. `scale` is still in the gradient."""
        if self.cadence.started:
            self._stepped.append(ids)
        is_due = self.cadence.count_step(index)
        if self.noisy:
            self.show_gradients(ids, scale, update=is_due)

    def show_gradients(self, ids: Ids, scale: float | Tensor, *, update: bool) -> None:
        if self.rule.uses("correct_gradient"):
            self.engine.correct_gradients(ids)
        if update and self.rule.uses("update"):
            self.engine.update(ids, scale)

    def end_batch(self) -> None:
        """Call it however the batch ends."""
        stepped, self._stepped = self._stepped, []
        try:
            if self.norms.layers:
                self.norms.end_batch()
            self.end_draw()
        finally:
            self.engine.restore()  # Again, in case the first restore was itself interrupted.
        if stepped:
            self.after_optimizer(None if None in stepped else {i for s in stepped for i in s or ()})

    def after_optimizer(self, ids: Ids) -> None:
        if self.noisy and self.rule.follows_steps():
            self.engine.measure_steps(ids)
        if self.rule.uses("after_step") and not self.engine.held:
            self.engine.after_step(ids)

    def refuse_written_back(self, *, final: bool = False) -> None:
        """`final` is the last look for the latest draw."""
        if self._is_watched:
            self._is_watched = False
            written_back.refuse(self.engine)
            self._is_watched = not final or self.engine.held

    def reconcile(self, wrapped: object, *, waits_anyway: bool) -> None:
        """Keep DDP's replicas equal after a step.

        Checking waits for the device, so it stops once no draw has been written to.
        """
        due = self._ever_noisy and (waits_anyway or self._replicas_may_differ)
        if due and (processes := replicas.replicas_of(wrapped)) is not None:
            self._replicas_may_differ = replicas.reconcile(self.engine, processes)
        elif due:
            self._replicas_may_differ = False

    def release(self) -> None:
        """Leave any draw, and free everything but the rule's state and the exact weights."""
        if self._engine is not None:
            self._engine.release()
        if self.is_running:
            self.norms.end_batch()
            # Weights that stay exact may still be rounded, and then need other statistics.
            stays_exact = self.rule.uses("deploy") and not self.rounds_evaluation
            self.norms.calls = self.norms.calls if stays_exact else None
            self.norms.layers, self.is_running = [], False

    def next_sample(self) -> tuple[str, int]:
        """Return a key for a draw that no trainer counts."""
        self._check_not_held()
        self._samples += 1
        return "sampled", self._samples

    def _check_not_held(self) -> None:
        if self.engine.held:
            raise RuntimeError("A draw is already held; leave that step or `sampled()` first.")

    @contextmanager
    def holding(
        self, key: tuple[str, int] | None, *, in_state_dict: bool = False
    ) -> Iterator[None]:
        """Hold a draw outside a step, or with no key the weights that will ship."""
        self._check_not_held()
        self.refuse_written_back(final=True)
        with self._unshipped():
            try:
                if key:
                    self.engine.draw(*key)
                else:
                    self.engine.deploy(in_state_dict=in_state_dict)
                yield
            finally:
                self.engine.restore()

    @contextmanager
    def exact(self) -> Iterator[None]:
        with ExitStack() as afterwards:
            for step in (self, *self.others):
                if step._engine is not None and step.model is self.model:
                    afterwards.callback(pausing.pause(step._engine, None))
                    afterwards.enter_context(step._unshipped())
            yield

    def ship(self, only: set[str] | None = None) -> None:
        """Put the rounded values in the weights, or in those with these names, and keep μ."""
        means = exact.exact_weights(self.engine)
        self.exact_weights = means if only is None else {name: means[name] for name in only}
        _LEFT_ROUNDED.setdefault(self.engine.model, {})[self._name] = self.exact_weights
        exact.ship(self.engine, only)

    def unship(self) -> set[str]:
        """Put μ back in place of the rounded weights that a run left, and name those."""
        names = exact.unship(self.engine, self.exact_weights) if self.exact_weights else set()
        self.exact_weights = {}
        if names and self.model is not None:
            _LEFT_ROUNDED.get(self.model, {}).pop(self._name, None)
        return names

    @contextmanager
    def _unshipped(self) -> Iterator[None]:
        before, names = self.exact_weights, self.unship()
        try:
            yield
        finally:
            if before and not self.is_running:
                self.ship(names & {slot.name for slot in self.engine.active_slots()})
                # The others may return, as when a weight average was swapped in for this block.
                self.exact_weights = {**before, **self.exact_weights}

    def rounded_statistics(self) -> Measured:
        """Return BatchNorm's statistics at the rounded weights, unless the model has them."""
        if not (self.norms.calls and self.rule.uses("deploy")):
            return {}
        with self.exact(), self.holding(None):
            return self.norms.measure()

    def sigma(self) -> dict[str, Tensor]:
        if self._engine is None and self.loaded is not None:
            return {name: sigma.clone() for name, sigma in self.loaded["sigma"].items()}
        return sigmas.by_name(self.engine)

    def state_dict(self) -> dict[str, Any]:
        counters = self.cadence.state_dict() | self.norms.state_dict() | {"draws": self._samples}
        has_met_model = self._engine is not None and self._engine.slots is not None
        saved = self.loaded or state.dump(self.engine if has_met_model else None)
        means = self.exact_weights
        if self.rounds_evaluation and has_met_model:
            with self._unshipped():
                means = exact.exact_weights(self.engine)
        return {**saved, **counters, "exact": dict(means)}

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> bool:
        """Return whether the rule goes on from it. None, or another rule's, starts afresh."""
        given = saved is not None
        saved = state.upgraded(state.dump(None) if saved is None else saved)
        self.cadence.load_state_dict(saved)
        self.norms.load_state_dict(saved)
        self._samples, self.exact_weights = saved["draws"], saved["exact"]
        # The Tuner saves a callback that has not met the parameters yet.
        fits = saved["rule"].get("name") in (None, self.rule.describe()["name"])
        self.loaded = saved if fits and saved["seed"] is not None else None
        self._is_watched = False
        if self._engine is not None:
            self._engine.reset()
        return given and fits

    def ships_as(self, saved: Mapping[str, Any]) -> bool:
        """Whether an evaluation would round the weights as the run of that state did."""
        return self.rounds_evaluation and self.rule.describe().items() <= saved["rule"].items()

    def load_exact(self) -> None:
        """Give the loaded state's exact weights to the model, which is from the same checkpoint."""
        if self.model is not None:
            exact.load_exact(self.model, self.exact_weights)
            self.exact_weights = {}
