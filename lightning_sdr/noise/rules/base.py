"""What every rule answers to."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_not_reassigned
from lightning_sdr.noise.context import Clock, Position, WeightContext
from lightning_sdr.noise.epsilon import Law, add_noise


class NoiseRule(ABC):
    """Says what a draw is. The engine keeps and restores the weights, seeds, saves and shards.

    Only `perturb` is needed::

        class Jitter(NoiseRule):
            def perturb(self, weight, context):
                return weight * (1 + 0.1 * torch.randn_like(weight))

    Every method runs without gradients. Keep whatever changes in `context.state`, not on the rule.
    Masked entries, such as −inf, read as 0 and are kept. Under FSDP2 `weight` is the whole tensor,
    unless `reach` says that a shard will do. Random numbers in `initial_state`, `update` and
    `after_step` are the same on every process.

    Attributes:
        min_dims: Tensors of fewer dimensions are left alone.
        reach: What one weight's treatment depends on: its "element", its output "channel", its
            tensor's "rms" or the whole "tensor". Under FSDP2 the first three spare an all-gather,
            and their state must have the weight's shape or be a scalar.
        updates_per_epoch: The default cadence of `update`; None is every optimiser step.
        drains: Whether the noise is meant to die away as the run goes on.
        distorts_statistics: Whether the noise lasts, and so widens BatchNorm's statistics.
        spares_padding: Whether an embedding's padding row is put back after `perturb`.
        stores_sigma: Whether `context.state["sigma"]` is σ, in the weight's shape. `update` then
            also gets a missing gradient, as zeros.
        remedy: What to lower when the noise swamps the weights.
    """

    min_dims: int = 0
    reach: Literal["element", "channel", "rms", "tensor"] = "tensor"
    updates_per_epoch: int | None = None
    drains: bool = False
    distorts_statistics: bool = True
    spares_padding: bool = True
    stores_sigma: bool = False
    remedy: str = "the rule's strength"
    # The arguments from which the constructor or the kernels derive other things.
    _fixed: ClassVar[tuple[str, ...]] = ()

    @override
    def __setattr__(self, name: str, value: object) -> None:
        check_not_reassigned(self, name, self._fixed)
        super().__setattr__(name, value)

    @abstractmethod
    def perturb(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        """Return the weight to train at, or change `weight` in place and return None.

        Torch's global generator is seeded for this parameter and draw, and put back afterwards.
        """

    def initial_state(self, weight: Tensor, context: WeightContext) -> dict[str, Tensor]:
        """Return the first `context.state`. Its key "sigma", if any, must broadcast to `weight`."""
        return {}

    def complete_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add what a first or a loaded state lacks, as one from an older release may."""
        return state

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
        """Return the weight that will ship, or change it in place.

        Evaluations, checkpoints and the trained model then use it. Given its own result, this
        should return it unchanged.
        """
        return None

    def already_deployed(self, weights: Iterable[tuple[Tensor, WeightContext]]) -> set[str]:
        """Name the weights that hold what will ship, which `deploy` must not change again."""
        return set()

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

    def follows_steps(self) -> bool:
        """If so, `context.state["squared_step"]` is set to the mean square of each step."""
        return False

    def draws_as_deployed(self, clock: Clock) -> bool:
        """If not, this step's batches stay out of BatchNorm's statistics."""
        return True

    def describe(self) -> dict[str, Any]:
        """Return the primitives that a checkpoint records of the rule."""
        return {"name": type(self).__name__}

    def uses(self, hook: str) -> bool:
        """Whether the engine has to call that optional method."""
        return getattr(type(self), hook) is not getattr(NoiseRule, hook)

    @override
    def __repr__(self) -> str:
        names = inspect.signature(type(self)).parameters
        shown = (f"{name}={getattr(self, name)!r}" for name in names if hasattr(self, name))
        return f"{type(self).__name__}({', '.join(shown)})"


class AdditiveNoise(NoiseRule):
    """A rule whose draw is μ + σ·ε. A subclass says what σ is."""

    distribution: Law

    @override
    @abstractmethod
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        """Return σ, broadcastable to `weight`."""

    def bounded(self, sigma: Tensor, weight: Tensor, context: WeightContext) -> Tensor:
        """Return as much of σ as is drawn. It may be given any rows of a tensor."""
        return sigma

    @override
    def perturb(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        add_noise(weight, self.sigma(weight, context), self.distribution, context, self.bounded)
        return None
