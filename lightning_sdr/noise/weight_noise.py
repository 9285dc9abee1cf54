"""Weight noise for a hand-written training loop."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from typing_extensions import override

from lightning_sdr import _patches
from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import run_seed
from lightning_sdr.noise import sigmas
from lightning_sdr.noise.cadence import Cadence
from lightning_sdr.noise.context import Position
from lightning_sdr.noise.engine import Ids, parameter_ids
from lightning_sdr.noise.model.selection import Globs, Selection, unwrapped
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.noise_ratio import SDR_ARGUMENTS, sdr_rule
from lightning_sdr.noise.step import Step

# A plain loop has no steps that log, so these stand in for them.
_STEPS_BETWEEN_WAITS = 50
_ARGUMENTS = {"model", "rule", "include", "exclude", "frozen", "merge_lora", "total_steps", "seed"}


class WeightNoise:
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
        if unknown := paper.keys() - SDR_ARGUMENTS:
            raise TypeError(f"WeightNoise got an unexpected keyword argument {min(unknown)!r}.")
        if rule is not None and paper:
            raise RefusalError(
                f"rule cannot be combined with {', '.join(paper)}, which describe the paper's "
                "rule; give the rule its own arguments, as in rule=DeltaRule(beta=0.1)."
            )
        self.rule = sdr_rule(**paper) if rule is None else rule
        self._total = (
            math.inf if total_steps is None else check_integer("total_steps", total_steps, 1)
        )
        # The loop says when to update, so every call of `update` is due.
        selection = Selection(self.rule, include, exclude, frozen, merge_lora)
        self._step = Step(selection, Cadence(), seed=seed)
        self._wrapped = model
        self._step.attach(unwrapped(model), run_seed())
        self._step.begin_run(
            self._position(0) if rule is not None else Position(per_epoch=1), [0], []
        )
        self._drew = self._stepped = False
        self._awaiting_use = ExitStack()
        self._follow_optimizers()

    @override
    def __setattr__(self, name: str, value: object) -> None:
        if "_step" in vars(self) and (name in _ARGUMENTS or name in SDR_ARGUMENTS):
            raise AttributeError(f"WeightNoise.{name} cannot be changed; make a new WeightNoise.")
        super().__setattr__(name, value)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_awaiting_use": ExitStack()}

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
        self._step.after_optimizer(ids)
        if not self._step.engine.held:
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

    @property
    def sigma(self) -> dict[str, Tensor]:
        """A float32 copy of the σ that a draw would use now, for each parameter by name."""
        return self._step.sigma()

    def summary(self) -> dict[str, float]:
        """Return the rule's figures; with a σ, `sigma_mean` and `noise_to_weight` among them."""
        return sigmas.summary(self._step.engine)

    @contextmanager
    def sampled(self) -> Iterator[None]:
        """Hold one draw in the parameters; run forward and backward inside."""
        step, key = self._step, self._step.next_sample()
        logs = (step.cadence.steps + 1) % _STEPS_BETWEEN_WAITS == 0
        self._awaiting_use.close()
        try:
            step.begin_batch(self._position(step.engine.clock.epochs), *key, logs=logs)
            self._drew, self._stepped = True, False
            step.draw()
            yield
        finally:
            step.end_batch()
            self._await_use()

    def _await_use(self) -> None:
        """A plain loop has no events, so `eval()`, `state_dict()` and copying stand for them."""
        norms = self._step.norms
        # One process alone may make those calls, and would wait for the others for ever.
        if norms.calls and not norms.calls.needs_all_processes:
            for layer in norms.layers:
                _patches.wrap(self._awaiting_use, layer, "train", self._before_mode)
                for name in ("_save_to_state_dict", "__getstate__"):
                    _patches.wrap(self._awaiting_use, layer, name, self._before_use)

    def _before_mode(self, train: Callable[[bool], nn.Module], mode: bool = True) -> object:
        return train(mode) if mode else self._before_use(train, mode)

    def _before_use(self, method: Callable[..., object], *arguments: object) -> object:
        self._awaiting_use.close()
        with self.exact(), self._shipped_weights():
            self._step.norms.keep_measured()
        return method(*arguments)

    def _shipped_weights(self) -> AbstractContextManager[object]:
        return self._step.holding(None) if self.rule.uses("deploy") else ExitStack()

    def exact(self) -> AbstractContextManager[None]:
        """Inside a step: hold the exact weights μ for this block, and then the same draw again."""
        return self._step.exact()

    @contextmanager
    def deployed(self) -> Iterator[None]:
        """Hold the weights that will ship: `Rounding`'s rounded ones, or else μ.

        BatchNorm's statistics are measured at those, and stay until the next training batch.
        """
        self._awaiting_use.close()
        with self._step.holding(None):
            self._step.norms.keep_measured()
            yield

    def update(self, *, epoch: float = 0, grad_scale: float | Tensor = 1.0) -> None:
        """Show the rule `.grad` divided by `grad_scale`; call it before any clipping.

        A non-finite gradient is skipped. A draw that is still held ends here. A fractional
        `epoch` moves `ramp_epochs` within an epoch.
        """
        if not isinstance(grad_scale, Tensor):
            grad_scale = check_number("grad_scale", grad_scale, 0, open_low=True)
        epoch, engine = check_number("epoch", epoch, 0), self._step.engine
        self._step.end_draw()
        if not (self._drew and engine.weights):  # Otherwise the draw has just done so.
            engine.refresh()
        engine.clock.epochs = epoch
        self._step.show_gradients(None, grad_scale, update=True)
        if self._drew:
            self._count_step()

    def after_step(self) -> None:
        """End a step that you made by hand. A `torch.optim.Optimizer`'s is noticed without it."""
        if self._step.engine.held:  # The step was made on the draw.
            self._step.after_optimizer(None)
            self._step.noisy = False
        self._step.end_draw()
        self._after_optimizer(None)

    def state_dict(self) -> dict[str, Any]:
        """Return the rule's state, which loads with `weights_only=True` and without this package.

        The callbacks store the same keys in a checkpoint, for every rule and trainer:

        - `version` is 3. Versions 1 and 2 are read too.
        - `rule` has the rule's name and grid, and `perturbed` the parameters that it perturbs.
        - `sigma` is SDR's σ before its bounds, and `state` any other state of the rule. Both hold
          whole tensors, by parameter name.
        - `exact` has the exact values of the weights that the model's `state_dict` holds rounded.
        - `running` has BatchNorm's statistics as training left them, and `unsettled` as they were
          before the noise-free batches.
        - `untrained` lists the selected names that have no state, and `early` those in the first
          half of the selection.
        - `seed`, `draws`, `epoch`, `steps`, `batches_done`, `repeats`, `settled` and `noise_free`
          are the counters from which draws, updates and BatchNorm's last batches follow.
        """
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
