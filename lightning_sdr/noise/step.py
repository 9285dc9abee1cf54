"""One training step's life, the same under every trainer. Each maps its events onto these:

begin_run
    begin_batch, draw         μ is kept, and the parameters hold the draw
    end_backward              μ is back, unless somebody has changed the draw
    before_optimizer          the rule sees the gradient, before any clipping
    end_draw                  μ is back in any case, and the optimiser moves it
    end_batch                 the rule's `after_step`, and BatchNorm's statistics
end_run
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_sdr._checks import check_integer
from lightning_sdr._seeding import derive_seed
from lightning_sdr.noise import sigmas, state
from lightning_sdr.noise.cadence import Cadence
from lightning_sdr.noise.context import Position
from lightning_sdr.noise.engine import Engine, Ids
from lightning_sdr.noise.leaks import DerivedWeights
from lightning_sdr.noise.memory import untracked
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.selection import Globs, Selection, replicas_of
from lightning_sdr.noise.statistics import Statistics


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    """What every weight-noise callback takes.

    Args:
        include: Globs of the parameter names to select; all by default.
        exclude: Globs of the parameter names to leave alone.
        frozen: Also perturb the selected parameters that need no gradient.
        merge_lora: Train a LoRA model at the draw of each merged weight, W + ΔW.
        start_step: Optimiser steps to take before the first draw.
        updates_per_epoch: How often the rule reacts to gradients; by default the rule decides.
        every_n_steps: The other cadence, in optimiser steps; 1 is every batch.
        settle_batches: With lasting noise and BatchNorm, the run's last batches that have no
            noise, so that the running statistics settle. At most a quarter of the run; 0 is off.
        evaluate_rounded: Validate, test and predict at the weights that will ship, if the rule
            defines them, as `Rounding` does.
        seed: Seeds the rule's state and draws; by default the run's seed.
        name: Tells two callbacks apart in logs, checkpoints and seeds; a second one needs it.
    """

    include: Globs = None
    exclude: Globs = None
    frozen: bool = False
    merge_lora: bool = False
    start_step: int = 0
    updates_per_epoch: int | None = None
    every_n_steps: int | None = None
    settle_batches: int = 30
    evaluate_rounded: bool = True
    seed: int | None = None
    name: str | None = None


class Step:
    """All that one callback, or one `WeightNoise`, knows and does.

    Attributes:
        noisy: Whether the latest batch got a draw.
        may_wait: A user's code follows the optimiser, so it is worth waiting for a device to see
            whether that has written the draw back.
    """

    def __init__(self, rule: NoiseRule, options: Options) -> None:
        self.selection = Selection(
            rule, options.include, options.exclude, options.frozen, options.merge_lora
        )
        per_epoch, every = options.updates_per_epoch, options.every_n_steps
        if per_epoch is None and every is None:
            per_epoch = rule.updates_per_epoch
        self.rule, self.cadence = rule, Cadence(per_epoch, every, options.start_step)
        self._statistics = Statistics(options.settle_batches)
        self.rounds_evaluation = options.evaluate_rounded and rule.uses("deploy")
        self._seed = None if options.seed is None else check_integer("seed", options.seed, 0)
        self._name = options.name
        self._engine: Engine | None = None
        self.loaded: Mapping[str, Any] | None = None
        self._key: tuple[int | str, ...] = ()
        self._stepped: list[Ids] = []
        self._samples = 0
        self.others: list[Step] = []
        self._diverging = True
        self.noisy = self.may_wait = self._ever_noisy = False

    @property
    def model(self) -> nn.Module | None:
        return None if self._engine is None else self._engine.model

    def attach(self, model: nn.Module, run_seed: int) -> None:
        """Start afresh on `model`, but for any state that is loaded and not used yet."""
        if self.loaded is None:
            self.load_state_dict(None)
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
        self.others = others
        self.cadence.begin_run(position, steps)
        self.selection.check_disjoint(self.engine.select(), (o.engine.select() for o in others))
        self.selection.warn_of_gaps(self.engine.model)
        self.rule.begin(position)
        self._statistics.begin_run(self.engine.model, position)
        if not self.cadence.started:  # The first σ follows the weights, so a save must not set it.
            self.engine.refresh()
        self._ever_noisy, self._diverging = False, True
        self.set_clock(position)

    def set_clock(self, position: Position) -> None:
        clock = self.engine.clock
        clock.step, clock.repeats = self.cadence.steps, self.cadence.repeats
        clock.epochs = position.epoch + position.batch / position.per_epoch
        known = math.isfinite(position.left)
        clock.progress = position.done / max(1, position.total) if known else None

    def begin_batch(self, position: Position, *key: int | str, trains: bool = True) -> None:
        """`key` names the batch's draw, from counters that a checkpoint holds."""
        self.engine.refuse_copies(may_wait=self.may_wait, final=True)
        self.cadence.begin_batch(position)
        self.set_clock(position)
        self._key, started = key, trains and self.cadence.started
        if started and not position.batch and self._statistics.could_settle(position):
            limit = self.rule.drained_below(self.engine.clock)
            self._statistics.lingers = (
                limit is not None and self.summary()["noise_to_weight"] > limit
            )
        self.noisy = self._statistics.begin_batch(self.rule, self.engine.clock, position, started)
        self._ever_noisy |= self.noisy

    def draw(self) -> None:
        """An optimiser such as SAM runs a batch twice, and gets the same ε again."""
        self.end_draw()
        if self.noisy:
            self.engine.draw(*self._key)

    def end_backward(self, ids: Ids = None) -> None:
        # Whoever changed the draw, as adversarial training does, may take that back later.
        if not (self.engine.remembers and self.engine.is_changed(ids)):
            self.engine.restore(ids)

    def before_optimizer(self, index: int, ids: Ids, scale: float | Tensor) -> None:
        """Call it once for each step of the optimiser `index`. `scale` is still in the gradient."""
        if self.cadence.started:
            self._stepped.append(ids)
        is_due = self.cadence.count_step(index)
        if self.noisy:
            self.engine.show_gradients(ids, scale, update=is_due)

    def end_draw(self, ids: Ids = None) -> None:
        if self.engine.remembers:
            self.engine.refuse_copies(may_wait=True)
        self.engine.restore(ids)

    def end_batch(self) -> None:
        """Call it however the batch ends."""
        stepped, self._stepped = self._stepped, []
        self._statistics.end_batch()
        try:
            self.end_draw()
        finally:
            self.engine.restore()
        if stepped:
            ids = None if None in stepped else {key for some in stepped for key in some or ()}
            self.engine.after_step(ids)

    def reconcile(self, wrapped: object, *, waits_anyway: bool) -> None:
        """After a step, keep DDP's replicas equal. This waits only while they tend to part."""
        due = self._ever_noisy and (waits_anyway or self._diverging)
        if due and (replicas := replicas_of(wrapped)) is not None:
            self._diverging = self.engine.reconcile(replicas)

    def end_run(self, replaced: str | None = None) -> None:
        """`replaced` says why the statistics that settled are not the model's any more."""
        self.engine.refuse_copies(may_wait=True, final=True)
        DerivedWeights(self.engine.model).refresh()
        if self._ever_noisy and (self.rule.distorts_statistics or self._statistics.lingers):
            self._statistics.warn_if_distorted(replaced)

    def release(self) -> None:
        """Leave μ in the model, and free everything but the rule's state."""
        if self._engine is not None:
            self._engine.release()

    def _check_not_held(self) -> None:
        if self.engine.held:
            raise RuntimeError("A draw is already held; leave that step or `sampled()` first.")

    def next_sample(self) -> tuple[str, int]:
        """Return a key for a draw that no trainer counts."""
        self._check_not_held()
        self._samples += 1
        return "sampled", self._samples

    @contextmanager
    def holding(self, key: tuple[str, int] | None) -> Iterator[None]:
        """Hold a draw outside a step, or with no key the weights that will ship."""
        self._check_not_held()
        self.engine.refuse_copies(may_wait=self.may_wait, final=True)
        try:
            if key:
                self.engine.draw(*key)
            else:
                self.engine.deploy()
            yield
        finally:
            self.engine.restore()
        self.engine.refuse_copies(may_wait=False, final=True)

    @contextmanager
    def exact(self) -> Iterator[None]:
        with ExitStack() as afterwards:
            for engine in filter(None, (step._engine for step in (self, *self.others))):
                afterwards.callback(engine.pause(None))
            yield

    @untracked()
    def summary(self) -> dict[str, float]:
        self.engine.refresh()
        figures = self.rule.figures(self.engine.clock)
        return figures | (sigmas.summary(self.engine.banks) if self.rule.uses("sigma") else {})

    def state_dict(self) -> dict[str, Any]:
        counters = self.cadence.state_dict() | self._statistics.state_dict()
        has_met_model = self._engine is not None and self._engine.slots is not None
        saved = self.loaded or state.dump(self.engine if has_met_model else None)
        return {**saved, **counters, "draws": self._samples}

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> bool:
        """Return whether the rule goes on from it. None, or another rule's, starts afresh."""
        given = saved is not None
        saved = state.upgraded(state.dump(None) if saved is None else saved)
        self.cadence.load_state_dict(saved)
        self._statistics.load_state_dict(saved)
        self._samples = saved["draws"]
        # The Tuner saves a callback that has not met the parameters yet.
        fits = saved["rule"].get("name") in (None, self.rule.describe()["name"])
        self.loaded = saved if fits and saved["seed"] is not None else None
        if self._engine is not None:
            self._engine.reset()
        return given and fits
