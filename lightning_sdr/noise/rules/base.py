"""What every rule answers to."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal

from torch import Tensor
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed, generator_states, seeded_global_generator
from lightning_sdr.noise.context import Clock, Position, WeightContext
from lightning_sdr.noise.weights import Weights

Gradients = Sequence[Tensor | None]
_HOOKS = ("perturb", "deploy", "update", "correct_gradient", "after_step", "sigma")


class NoiseRule(ABC):
    """Says what a draw is. The engine keeps and restores the weights, seeds, saves and shards.

    Only `perturb` is needed::

        class Jitter(NoiseRule):
            def perturb(self, weight, context):
                return weight * (1 + 0.1 * torch.randn_like(weight))

    Every method runs without gradients. Keep whatever changes in `context.state`, not on the rule.
    The engine calls each method's `_all` form, which a shipped rule does on many tensors at once.

    Attributes:
        min_dims: Tensors of fewer dimensions are left alone.
        reach: What one weight's treatment depends on: its "element", its output "channel", its
            tensor's "rms" or the whole "tensor". Under FSDP2 the first two spare an all-gather,
            and their state must have the weight's shape.
        updates_per_epoch: The default cadence of `update`; None is every optimiser step.
        drains: Whether the noise is meant to die away as the run goes on.
        distorts_statistics: Whether BatchNorm's statistics need some noise-free batches at the end.
        spares_padding: Whether an embedding's padding row is put back after `perturb`.
        stores_sigma: Whether `context.state["sigma"]` is σ, in the weight's shape.
        batched: Whether all of it is shipped code, which makes the same draw when asked again.
        remedy: What to lower when the noise swamps the weights.
    """

    min_dims: int = 0
    reach: Literal["element", "channel", "rms", "tensor"] = "tensor"
    updates_per_epoch: int | None = None
    drains: bool = False
    distorts_statistics: bool = True
    spares_padding: bool = True
    stores_sigma: bool = False
    batched: bool = False
    remedy: str = "the rule's strength"

    def __init_subclass__(cls) -> None:
        """A subclass that changes a method for one tensor must not inherit its batched form."""
        super().__init_subclass__()
        for hook in _HOOKS:
            home = next(base for base in cls.__mro__ if f"{hook}_all" in vars(base))
            if getattr(cls, hook) is not getattr(home, hook):
                setattr(cls, f"{hook}_all", getattr(NoiseRule, f"{hook}_all"))
                cls.batched = False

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

    def begin(self, position: Position) -> None:
        """Raise or warn if the rule's schedule does not fit the run."""
        return

    def figures(self, clock: Clock) -> dict[str, float]:
        """Return figures to log."""
        return {}

    def drained_below(self, clock: Clock) -> float | None:
        """Return the `noise_to_weight` above which the noise counts as lasting after all."""
        return None

    def draws_as_deployed(self, clock: Clock) -> bool:
        """If not, this step's batches stay out of BatchNorm's statistics."""
        return True

    def describe(self) -> dict[str, object]:
        """Return the primitives that a checkpoint records of the rule."""
        return {"name": type(self).__name__}

    def uses(self, hook: str) -> bool:
        """Whether the engine has to call that optional method."""
        return getattr(type(self), hook) is not getattr(NoiseRule, hook)

    def perturb_all(self, weights: Weights) -> None:
        for weight, context in _present(weights):
            seed = derive_seed(context.clock.draw, context.name)
            with seeded_global_generator(seed, weight.device):
                before = generator_states(weight.device)
                _write(weight, self.perturb(weight, context), context)
                context.is_random = generator_states(weight.device) != before

    def deploy_all(self, weights: Weights) -> None:
        for weight, context in _present(weights):
            # From the name alone, so that what is evaluated is what ships.
            with seeded_global_generator(derive_seed("deploy", context.name), weight.device):
                _write(weight, self.deploy(weight, context), context)

    def update_all(self, weights: Weights, gradients: Gradients, scale: float | Tensor) -> None:
        for (weight, context), gradient in zip(weights, gradients, strict=True):
            if gradient is not None and weight.numel():
                with seeded_for_all_processes("update", weight, context):
                    self.update(weight.detach(), gradient / scale, context)

    def correct_gradient_all(self, weights: Weights, gradients: Gradients) -> None:
        for (weight, context), gradient in zip(weights, gradients, strict=True):
            if gradient is not None and weight.numel():
                self.correct_gradient(weight.detach(), gradient, context)

    def after_step_all(self, weights: Weights) -> None:
        for weight, context in _present(weights):
            with seeded_for_all_processes("after step", weight, context):
                _write(weight, self.after_step(weight, context), context)

    def sigma_all(self, weights: Weights) -> Sequence[Tensor | None]:
        return [self.sigma(w, context) if w.numel() else w.float() for w, context in weights]

    @override
    def __repr__(self) -> str:
        names = inspect.signature(type(self)).parameters
        shown = (f"{name}={getattr(self, name)!r}" for name in names if hasattr(self, name))
        return f"{type(self).__name__}({', '.join(shown)})"


def _present(weights: Weights) -> Iterator[tuple[Tensor, WeightContext]]:
    """FSDP2 may leave a process an empty shard."""
    return ((weight.detach(), context) for weight, context in weights if weight.numel())


def seeded_for_all_processes(
    purpose: str, weight: Tensor, context: WeightContext
) -> AbstractContextManager[None]:
    """What lasts beyond a draw must come out the same on every process."""
    seed = derive_seed(context.clock.seed, purpose, context.name, context.clock.step)
    return seeded_global_generator(seed, weight.device)


def _write(weight: Tensor, result: object, context: WeightContext) -> None:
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
