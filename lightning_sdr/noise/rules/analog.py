"""Hardware-aware training for analog in-memory computing."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.rules.additive import AdditiveNoise, unless_masked

_EQUAL = 1e-4


def _largest(values: Tensor, axes: list[int]) -> Tensor:
    # Two passes, but no copy of the tensor's size.
    return torch.maximum(values.amax(axes), values.amin(axes).neg_())


def _spread(values: Tensor, axes: list[int] | None, count: int) -> Tensor:
    """The standard deviation, from two sums: on a CPU `torch.std` takes thirty times as long."""
    wide = torch.promote_types(values.dtype, torch.float32)
    squares: Tensor = torch.linalg.vector_norm(values, dim=axes, dtype=wide).square_()
    about_mean = squares - values.sum(axes, dtype=wide).square_() / count
    # Equal weights have no spread to clip to, and would all become 0.
    return torch.where(about_mean > _EQUAL * squares, about_mean / (count - 1), torch.inf).sqrt_()


class AnalogNoise(AdditiveNoise):
    """σ follows each output channel's largest weight, which clipping keeps small.

    A chip maps that weight to its largest conductance, so its noise scales with it.

    Args:
        ratio: σ over the channel's largest magnitude.
        clip: After each optimiser step, weights are clipped to this many standard deviations
            on either side of 0. None turns that off.
        clip_per: Take that standard deviation over each output "channel" or each "tensor".
        distribution: The law of ε, as for `DeltaRule`.
    """

    min_dims = 2
    remedy = "ratio"

    def __init__(
        self,
        ratio: float,
        *,
        clip: float | None = 2.5,
        clip_per: Literal["channel", "tensor"] = "channel",
        distribution: str | Distribution = "gaussian",
    ) -> None:
        super().__init__(distribution)
        self.ratio = check_number("ratio", ratio, 0)
        # At 1 or less, each clipping shrinks the deviation that sets the next, down to nothing.
        self.clip = None if clip is None else check_number("clip", clip, 1, open_low=True)
        check_choice("clip_per", clip_per, ("channel", "tensor"))
        self.clip_per = self.reach = clip_per

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        return unless_masked(context.per_channel(weight, _largest).float()).mul_(self.ratio)

    @override
    def after_step(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        by_channel = self.clip_per == "channel"
        count = context.channel_size(weight) if by_channel else weight.numel()
        if self.clip is None or count < 2:
            return None
        measure = partial(_spread, count=count)
        spread = context.per_channel(weight, measure) if by_channel else measure(weight, None)
        bound = spread.mul_(self.clip).to(weight.dtype)
        # Two vectorised passes beat `clamp_` with tensors for bounds.
        return torch.maximum(torch.minimum(weight, bound, out=weight), -bound, out=weight)
