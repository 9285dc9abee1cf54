"""Weight noise for a hand-written training loop."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import run_seed
from lightning_sdr.noise import rule_calls
from lightning_sdr.noise.context import RunLength
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.optimizers import parameter_ids
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.noise_ratio import paper_rule
from lightning_sdr.noise.selection import Selection


def unwrapped(model: nn.Module) -> nn.Module:
    """Look through DDP and Fabric, so that names and `state_dict` are the model's own."""
    if not isinstance(model, nn.Module):
        raise RefusalError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = vars(model).get("_original_module", model._modules.get("_original_module"))
    return model if inner is None else unwrapped(inner)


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
        rule: Any `NoiseRule`. Without one, `beta` to `distribution` are those of `DeltaRule`.
        noise_ratio: Makes the noise last. In each tensor of two or more dimensions, σ is this
            multiple of rms μ.
        ramp_epochs: Epochs over which the ratio rises from a tenth of `noise_ratio`.
        include: Globs of the parameter names to select; all by default.
        exclude: Globs of the parameter names to leave alone.
        frozen: Also perturb the selected parameters that need no gradient.
        total_steps: The run's optimiser steps, for a rule with a ramp.
        seed: Seeds σ and ε; by default the last `torch.manual_seed`. Give every process the
            same one: the rank is mixed into ε.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        rule: NoiseRule | None = None,
        beta: float | None = None,
        zeta: float | None = None,
        anneal: str | None = None,
        anneal_rate: float | None = None,
        early_layer_factor: float | None = None,
        sigma_init: str | float | None = None,
        distribution: str | Distribution | None = None,
        noise_ratio: float | None = None,
        ramp_epochs: int | None = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        frozen: bool = False,
        total_steps: int | None = None,
        seed: int | None = None,
    ) -> None:
        paper: dict[str, Any] = {
            "beta": beta,
            "zeta": zeta,
            "anneal": anneal,
            "anneal_rate": anneal_rate,
            "early_layer_factor": early_layer_factor,
            "sigma_init": sigma_init,
            "distribution": distribution,
            "noise_ratio": noise_ratio,
            "ramp_epochs": ramp_epochs,
        }
        paper = {name: value for name, value in paper.items() if value is not None}
        if rule is not None and paper:
            raise RefusalError(
                f"rule cannot be combined with {', '.join(paper)}, which describe the paper's "
                "rule; give the rule its own arguments, as in rule=DeltaRule(beta=0.1)."
            )
        self._has_own_rule = rule is not None
        selection = Selection(
            paper_rule(**paper) if rule is None else rule, include, exclude, frozen
        )
        if total_steps is not None:
            total_steps = check_integer("total_steps", total_steps, 1)
        self._total_steps = total_steps
        seed = run_seed() if seed is None else check_integer("seed", seed, 0)
        self._engine = Engine(unwrapped(model), selection, seed)
        self._engine.select()
        selection.warn_of_gaps(self._engine.model)
        self.rule.begin(RunLength(batches=total_steps if self._has_own_rule else None))
        self._drew = self._stepped = False
        self._set_step(0)
        self._follow_optimizers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._follow_optimizers()

    def _follow_optimizers(self) -> None:
        if not self._has_own_rule:
            return
        reference = weakref.ref(self)

        def on_step(optimizer: Optimizer, *_: object) -> None:
            if (noise := reference()) is not None and noise._drew:
                noise._end_step(noise._engine.parts(parameter_ids(optimizer)))

        weakref.finalize(self, register_optimizer_step_post_hook(on_step).remove)

    def _end_step(self, parts: rule_calls.Parts) -> None:
        if parts and not self._engine.held:
            self._stepped = True
            rule_calls.after_step(parts)

    def _set_step(self, step: int) -> None:
        self._engine.clock.step = step
        if self._total_steps:
            self._engine.clock.progress = min(1, step / self._total_steps)

    @property
    def rule(self) -> NoiseRule:
        return self._engine.rule

    @property
    def sigma(self) -> dict[str, Tensor]:
        """The float32 σ of each parameter that has one, by name. `DeltaRule`'s is live."""
        return self._engine.sigma()

    def sampled(self) -> AbstractContextManager[None]:
        """Hold one draw in the parameters; run forward and backward inside."""
        if not self._engine.held:
            self._set_step(self._engine.clock.step + self._stepped)
            self._drew, self._stepped = True, False
        return self._engine.sampled()

    def deployed(self) -> AbstractContextManager[None]:
        """Hold the weights that will ship: `Rounding`'s rounded ones, or else μ."""
        return self._engine.deployed()

    def update(self, *, epoch: float = 0, grad_scale: float | Tensor = 1.0) -> None:
        """Show the rule `.grad` divided by `grad_scale`; call it before any clipping.

        A non-finite gradient is skipped. A draw that is still held ends here. A fractional
        `epoch` moves `ramp_epochs` within an epoch.
        """
        if not isinstance(grad_scale, Tensor):
            grad_scale = check_number("grad_scale", grad_scale, 0, open_low=True)
        self._engine.clock.epochs = check_number("epoch", epoch, 0)
        self._engine.restore()
        self._engine.refresh()
        rule_calls.correct_gradients(self._engine.parts())
        rule_calls.update(self._engine.parts(), grad_scale)
        self._stepped = self._drew

    def after_step(self) -> None:
        """End a step that you made by hand. A `torch.optim.Optimizer`'s is noticed without it."""
        self._engine.restore()
        self._engine.refresh()
        self._end_step(self._engine.parts())

    def summary(self) -> dict[str, float]:
        """Return the rule's figures; with a σ, `sigma_mean` and `noise_to_weight` among them."""
        return self._engine.summary()

    def state_dict(self) -> dict[str, Any]:
        step = {"step": self._engine.clock.step + self._stepped} if self._has_own_rule else {}
        return self._engine.state_dict() | step

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._engine.load_state_dict(state_dict)
        self._drew = self._stepped = False
        self._set_step(state_dict.get("step", 0))
