"""Hardware-aware training for analog in-memory computing."""

from typing import Literal

import torch
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.epsilon import checked_law
from lightning_sdr.noise.model.memory import wide
from lightning_sdr.noise.rules.base import AdditiveNoise

# A variance below this share of the mean square is rounding error: the weights are all equal.
NO_SPREAD = 1e-4


def _deviation(values: Tensor, axes: list[int]) -> Tensor:
    """Return the standard deviation, from two sums: a CPU's `std` takes thirty times as long."""
    values = values.to(wide(values.dtype))
    total, squares = values.sum(axes), values.square().sum(axes)
    count = values.numel() // total.numel()
    about_mean = squares - total.square() / count
    # Equal weights have no spread to clip to, and would all become 0.
    return torch.where(about_mean > NO_SPREAD * squares, about_mean / (count - 1), torch.inf).sqrt()


def _largest_magnitude(values: Tensor, axes: list[int]) -> Tensor:
    return torch.maximum(values.amax(axes), -values.amin(axes))


class AnalogNoise(AdditiveNoise):
    """σ follows each output channel's largest weight.

    A chip maps that weight to its largest conductance, so its noise scales with it. Biases are
    left alone.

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
    _fixed = ("clip", "clip_per", "distribution")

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
        return context.per_channel(weight, _largest_magnitude).float() * self.ratio

    @override
    def after_step(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        if self.clip is not None:
            if self.clip_per == "channel":
                deviation = context.per_channel(weight, _deviation)
            else:
                deviation = _deviation(weight.flatten(), [0])
            bound = (self.clip * deviation).to(weight.dtype)
            weight.clamp_(-bound, bound)
        return None

    @override
    def uses(self, hook: str) -> bool:
        if hook == "after_step" and type(self).after_step is AnalogNoise.after_step:
            return self.clip is not None
        return super().uses(hook)
