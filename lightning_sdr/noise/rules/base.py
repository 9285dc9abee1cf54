"""What every rule answers to."""

import inspect
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.noise.context import Clock, RunLength, WeightContext
from lightning_sdr.noise.weights import Weights


@dataclass(frozen=True)
class Gradients:
    """One step's gradients: dense or None, still times `scale`. `finite` covers all of them."""

    tensors: list[Tensor | None]
    scale: float | Tensor
    finite: Tensor


class NoiseRule(ABC):
    """Says what a draw is. The engine keeps and restores the weights, seeds, saves and shards.

    Only `perturb` is needed::

        class Jitter(NoiseRule):
            def perturb(self, weight, context):
                return weight * (1 + 0.1 * torch.randn_like(weight))

    Every method runs without gradients. Keep whatever changes in `context.state`, not on the rule.

    Attributes:
        min_dims: Tensors of fewer dimensions are left alone.
        reach: What one weight's treatment depends on: its "element", its output "channel" or the
            whole "tensor". Under FSDP2 the first two spare an all-gather, and their state must
            have the weight's shape.
        updates_per_epoch: The default cadence of `update`; None is every optimiser step.
        drains: Whether the noise is meant to die away as the run goes on.
        distorts_statistics: Whether BatchNorm's statistics need some noise-free batches at the end.
        spares_padding: Whether an embedding's padding row is put back after `perturb`.
        stores_sigma: Whether `context.state["sigma"]` is σ, to be saved in the weight's shape.
        remedy: What to lower when the noise swamps the weights.
    """

    min_dims: int = 0
    reach: Literal["element", "channel", "tensor"] = "tensor"
    updates_per_epoch: int | None = None
    drains: bool = False
    distorts_statistics: bool = True
    spares_padding: bool = True
    stores_sigma: bool = False
    remedy: str = "the rule's strength"

    @abstractmethod
    def perturb(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        """Return the weight to train at, or change `weight` in place and return None.

        Torch's global generator is seeded for this parameter and draw, and put back afterwards.
        """

    def initial_state(self, weight: Tensor, context: WeightContext) -> dict[str, Tensor]:
        """Return the first `context.state`. Random numbers are the same on every process."""
        return {}

    def update(self, weight: Tensor, gradient: Tensor, context: WeightContext) -> None:
        """React to a step's unscaled, unclipped gradient. One that is not finite is skipped."""
        return

    def correct_gradient(self, weight: Tensor, gradient: Tensor, context: WeightContext) -> None:
        """Change each step's gradient in place, linearly: it may still carry a loss scale."""
        return

    def after_step(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        """Return the weight to keep after the optimiser's step, or change it in place."""
        return None

    def deploy(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        """Return the weight that will ship, or change it in place. Evaluation then runs at it."""
        return None

    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        """Return the noise's standard deviation, broadcastable to `weight`, for the logs."""
        return None

    def check(self, contexts: list[WeightContext]) -> None:
        """Raise a ValueError if the rule cannot work on these parameters."""
        return

    def begin(self, run: RunLength) -> None:
        """Raise or warn if the rule's schedule does not fit the run."""
        return

    def figures(self, clock: Clock) -> dict[str, float]:
        """Return figures to log."""
        return {}

    def draws_as_deployed(self, clock: Clock) -> bool:
        """If not, this step's batches stay out of BatchNorm's statistics."""
        return True

    def describe(self) -> dict[str, object]:
        """Return the primitives that a checkpoint records of the rule."""
        return {"name": type(self).__name__}

    def uses(self, hook: str) -> bool:
        """Whether the engine has to call that optional method."""
        names = (hook, f"{hook}_all")
        return any(getattr(type(self), n, None) is not getattr(NoiseRule, n, None) for n in names)

    def rule_for(self, dims: int) -> "NoiseRule":
        """Return the rule that governs tensors of that many dimensions."""
        return self

    def perturb_all(self, weights: Weights) -> None:
        """The form that the engine calls, for a rule that can do many tensors at once."""
        for weight, context in weights:
            with seeded_global_generator(
                derive_seed(context.clock.draw, context.name), weight.device
            ):
                write(weight, self.perturb(weight, context), context)

    def update_all(self, weights: Weights, gradients: Gradients) -> None:
        """The form that the engine calls. This one waits for the device."""
        if not gradients.finite:
            return
        for (weight, context), gradient in zip(weights, gradients.tensors, strict=True):
            if gradient is not None:
                with seeded_for_all_processes("update", weight, context):
                    self.update(weight, gradient / gradients.scale, context)

    @override
    def __repr__(self) -> str:
        names = inspect.signature(type(self)).parameters
        shown = (f"{name}={getattr(self, name)!r}" for name in names if hasattr(self, name))
        return f"{type(self).__name__}({', '.join(shown)})"


def seeded_for_all_processes(
    purpose: str, weight: Tensor, context: WeightContext
) -> AbstractContextManager[None]:
    """What lasts beyond a draw must come out the same on every process."""
    seed = derive_seed(context.clock.seed, purpose, context.name, context.clock.step)
    return seeded_global_generator(seed, weight.device)


def write(weight: Tensor, result: object, context: WeightContext) -> None:
    """Take over what a rule's method returned."""
    if result is None or result is weight:
        return
    if not isinstance(result, Tensor) or result.shape != weight.shape:
        got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
        raise RefusalError(
            f"The rule must return a tensor of shape {tuple(weight.shape)} for {context.name!r}, "
            f"or None after changing it in place; got {got}."
        )
    weight.copy_(result)
