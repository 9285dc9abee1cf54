"""Weight noise for a hand-written training loop."""

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from typing_extensions import override

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import run_seed
from lightning_sdr.noise.access import NoiseAccess
from lightning_sdr.noise.context import Position
from lightning_sdr.noise.engine import Ids, parameter_ids
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.noise_ratio import SdrArguments
from lightning_sdr.noise.selection import Globs, unwrapped
from lightning_sdr.noise.step import Options, Step

_STEPS_BETWEEN_WAITS = 50


class WeightNoise(NoiseAccess):
    """Trains a model at perturbed weights, under `rule` or else the stochastic delta rule.

    Example::

        noise = WeightNoise(model)
        with noise.sampled():
            loss_fn(model(x), y).backward()
        noise.update(epoch=epoch)
        optimizer.step()

    Args:
        model: Its parameters are the means μ.
        rule: Any `NoiseRule`.
        include: Globs of the parameter names to select; all by default.
        exclude: Globs of the parameter names to leave alone.
        frozen: Also perturb the selected parameters that need no gradient.
        merge_lora: Train a LoRA model at the draw of each merged weight, W + ΔW.
        total_steps: The run's optimiser steps, for a rule with a ramp.
        seed: Seeds σ and ε; by default the last `torch.manual_seed`. Give every process the
            same one: the rank is mixed into ε.
        **paper: Without a rule, those of `DeltaRule`, and `noise_ratio` and `ramp_epochs`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        rule: NoiseRule | None = None,
        include: Globs = None,
        exclude: Globs = None,
        frozen: bool = False,
        merge_lora: bool = False,
        total_steps: int | None = None,
        seed: int | None = None,
        **paper: Any,
    ) -> None:
        if unknown := paper.keys() - {field.name for field in fields(SdrArguments)}:
            raise TypeError(f"WeightNoise got an unexpected keyword argument {min(unknown)!r}.")
        if rule is not None and paper:
            raise RefusalError(
                f"rule cannot be combined with {', '.join(paper)}, which describe the paper's "
                "rule; give the rule its own arguments, as in rule=DeltaRule(beta=0.1)."
            )
        self.rule = SdrArguments(**paper).make_rule() if rule is None else rule
        self._total = (
            math.inf if total_steps is None else check_integer("total_steps", total_steps, 1)
        )
        options = Options(
            include=include, exclude=exclude, frozen=frozen, merge_lora=merge_lora, seed=seed
        )
        # The loop says when to update, and has no batches to count for BatchNorm.
        options.every_n_steps, options.settle_batches = 1, 0
        self._step = Step(self.rule, options)
        self._wrapped = model
        self._step.attach(unwrapped(model), run_seed())
        self._step.begin_run(
            self._position(0) if rule is not None else Position(per_epoch=1), [0], []
        )
        self._drew = self._stepped = False
        self._follow_optimizers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._follow_optimizers()

    def _follow_optimizers(self) -> None:
        reference = weakref.ref(self)

        def on_step(optimizer: Optimizer, *_: object) -> None:
            if (noise := reference()) is not None and noise._drew:
                ids = parameter_ids(optimizer)
                if any(id(slot.parameter) in ids for slot in noise._step.engine.slots or ()):
                    noise._after_optimizer(ids)

        weakref.finalize(self, register_optimizer_step_post_hook(on_step).remove)

    def _after_optimizer(self, ids: Ids) -> None:
        self._count_step()
        if not self._step.engine.held:
            self._step.engine.after_step(ids)
            due = self._step.cadence.steps % _STEPS_BETWEEN_WAITS == 0
            self._step.reconcile(self._wrapped, waits_anyway=due)

    def _count_step(self) -> None:
        """All updates and optimisers between two draws are one step."""
        if not self._stepped:
            self._stepped = True
            self._step.cadence.count_step(0)

    def _position(self, epoch: float) -> Position:
        done = min(self._step.cadence.steps, self._total)
        return Position(epoch, done=done, left=self._total - done)

    @override
    @contextmanager
    def sampled(self) -> Iterator[None]:
        """Hold one draw in the parameters; run forward and backward inside."""
        step, key = self._step, self._step.next_sample()
        step.begin_batch(self._position(step.engine.clock.epochs), *key)
        self._drew, self._stepped = True, False
        try:
            step.draw()
            yield
        finally:
            step.end_batch()

    def deployed(self) -> AbstractContextManager[None]:
        """Hold the weights that will ship: `Rounding`'s rounded ones, or else μ."""
        return self._step.holding(None)

    def update(self, *, epoch: float = 0, grad_scale: float | Tensor = 1.0) -> None:
        """Show the rule `.grad` divided by `grad_scale`; call it before any clipping.

        A non-finite gradient is skipped. A draw that is still held ends here. A fractional
        `epoch` moves `ramp_epochs` within an epoch.
        """
        if not isinstance(grad_scale, Tensor):
            grad_scale = check_number("grad_scale", grad_scale, 0, open_low=True)
        epoch, engine = check_number("epoch", epoch, 0), self._step.engine
        self._step.end_draw()
        engine.refresh()
        engine.clock.epochs = epoch
        engine.show_gradients(None, grad_scale, update=True)
        if self._drew:
            self._count_step()

    def after_step(self) -> None:
        """End a step that you made by hand. A `torch.optim.Optimizer`'s is noticed without it."""
        self._step.end_draw()
        self._after_optimizer(None)

    def state_dict(self) -> dict[str, Any]:
        self._step.engine.refresh()
        return self._step.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        before = self._step.state_dict()
        try:
            self._step.load_state_dict(state_dict)
            self._step.set_clock(self._position(self._step.engine.clock.epochs))
        except RefusalError:
            self._step.load_state_dict(before)
            raise
        self._drew = self._stepped = False
