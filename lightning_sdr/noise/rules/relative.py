"""Noise in proportion to the weights' size."""

import math
from typing import Literal

from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.context import Clock, Position, WeightContext
from lightning_sdr.noise.epsilon import checked_law
from lightning_sdr.noise.model.memory import norm
from lightning_sdr.noise.rules.base import AdditiveNoise

_RAMP_START = 0.1


def risen(share: float) -> float:
    """Rise from a tenth to 1 along a cosine, as `share` goes from 0 to 1."""
    return 1.0 if share >= 1 else 1 - (1 - _RAMP_START) * (1 + math.cos(math.pi * share)) / 2


def _rms(values: Tensor, axes: list[int]) -> Tensor:
    norms = norm(values, axes).float()
    return norms / math.sqrt(values.numel() / norms.numel())


class RelativeNoise(AdditiveNoise):
    """Lasting noise: in each tensor of two or more dimensions, σ is a multiple of rms μ.

    Args:
        ratio: That multiple.
        per: Take the rms of each "tensor", or of each output "channel".
        ramp: The share of the run over which the ratio rises from a tenth, along a cosine. With a
            loader of unknown length it needs `max_steps`.
        distribution: The law of ε, as for `DeltaRule`.
    """

    min_dims = 2
    remedy = "ratio"
    _fixed = ("per", "ramp", "distribution")

    def __init__(
        self,
        ratio: float,
        *,
        per: Literal["tensor", "channel"] = "tensor",
        ramp: float = 0.0,
        distribution: str | Distribution = "gaussian",
    ) -> None:
        self.distribution = checked_law(distribution)
        self.ratio = check_number("ratio", ratio, 0)
        check_choice("per", per, ("tensor", "channel"))
        self.per, self.reach = per, "channel" if per == "channel" else "rms"
        self.ramp = check_number("ramp (a share of the run)", ramp, 0, 1)

    def ratio_at(self, clock: Clock) -> float:
        if not self.ramp or clock.progress is None:
            return self.ratio
        return self.ratio * risen(clock.progress / self.ramp)

    @override
    def begin(self, position: Position) -> None:
        if self.ramp and math.isinf(position.left):
            raise RefusalError(
                f"ramp={self.ramp} is a share of the run, whose length is unknown; give the "
                "Trainer max_steps, give WeightNoise total_steps, or set ramp=0."
            )

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        rms = context.per_channel(weight, _rms) if self.per == "channel" else context.rms(weight)
        return rms * self.ratio_at(context.clock)

    @override
    def figures(self, clock: Clock) -> dict[str, float]:
        return {"ratio": self.ratio_at(clock)}
