"""Hardware-aware training for analog in-memory computing."""

from typing import Literal

import torch
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr.noise.chunks import Groups, GroupShape
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.distributions import checked_law
from lightning_sdr.noise.rules.additive import AdditiveNoise
from lightning_sdr.noise.weights import Weights

_EQUAL = 1e-4


def _whole(weight: Tensor, context: WeightContext) -> GroupShape:
    return 1, weight.numel(), 1, 1


def _deviations(groups: Groups, flat: Tensor) -> Tensor:
    """Each group's standard deviation, from two sums: a CPU's `std` takes thirty times as long."""
    counts = groups.sizes(flat)
    squared_sums = groups.sums(flat).square_()
    squares = groups.sums(flat.square_())
    about_mean = torch.addcdiv(squares, squared_sums, counts, value=-1)
    # Equal weights have no spread to clip to, and would all become 0.
    return torch.where(about_mean > _EQUAL * squares, about_mean / (counts - 1), torch.inf).sqrt_()


class AnalogNoise(AdditiveNoise):
    """σ follows each output channel's largest weight.

    A chip maps that weight to its largest conductance, so its noise scales with it.

    Args:
        ratio: σ over the channel's largest magnitude.
        clip: After each optimiser step, weights are clipped to this many standard deviations
            on either side of 0, for good. 2.5 suits a noisy chip, but wears away channels of few
            weights, of sparse ones or of one sign.
        clip_per: Take that standard deviation over each output "channel" or each "tensor".
        distribution: The law of ε, as for `DeltaRule`.
    """

    min_dims = 2
    remedy = "ratio"

    def __init__(
        self,
        ratio: float,
        *,
        clip: float | None = None,
        clip_per: Literal["channel", "tensor"] = "channel",
        distribution: str | Distribution = "gaussian",
    ) -> None:
        self.distribution = checked_law(distribution)
        self.ratio = check_number("ratio", ratio, 0)
        # At 1 or less, each clipping shrinks the deviation that sets the next, down to nothing.
        self.clip = None if clip is None else check_number("clip", clip, 1, open_low=True)
        check_choice("clip_per", clip_per, ("channel", "tensor"))
        self.clip_per = self.reach = clip_per

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        return context.per_channel(weight.abs(), torch.amax).float() * self.ratio

    @override
    def sigma_all(self, weights: Weights) -> list[Tensor]:
        def measure(groups: Groups, flat: Tensor) -> Tensor:
            return groups.reduce(lambda run: run.amax([1, 3]), flat.abs_()).float().mul_(self.ratio)

        return weights.per_channel(measure)

    @override
    def after_step(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        AnalogNoise.after_step_all(self, Weights([weight], [context]))
        return None

    @override
    def after_step_all(self, weights: Weights) -> None:
        if (clip := self.clip) is None:
            return

        def measure(groups: Groups, flat: Tensor) -> Tensor:
            return _deviations(groups, flat).mul_(clip).to(weights.dtype)

        by_channel = self.clip_per == "channel"
        bounds = weights.per_channel(measure) if by_channel else weights.per_group(_whole, measure)
        torch._foreach_clamp_max_(weights.tensors, bounds)
        torch._foreach_clamp_min_(weights.tensors, torch._foreach_neg(bounds))

    @override
    def uses(self, hook: str) -> bool:
        unused = hook == "after_step" and self.clip is None and self.batched
        return super().uses(hook) and not unused
