"""Every rule, for the tests that each of them must pass."""

import pytest
import torch

from examples.own_rule import DropWeights
from lightning_sdr import AbsoluteNoise, AnalogNoise, DeltaRule, NoiseRule, RelativeNoise, Rounding


class Tracking(NoiseRule):
    """A user's rule with state: its noise follows a running mean of the tensor's |g|."""

    def initial_state(self, weight, context):
        return {"level": 0.05 + 0.05 * torch.rand(())}

    def perturb(self, weight, context):
        weight.add_(torch.randn_like(weight) * context.state["level"])

    def update(self, weight, gradient, context):
        context.state["level"].lerp_(gradient.abs().mean().float().clamp(0.05, 0.1), 0.5)


RULES = {
    "delta": DeltaRule(sigma_init=0.1),
    "relative": RelativeNoise(0.3, ramp=0.5),
    "per-channel": RelativeNoise(0.3, per="channel"),
    "absolute": AbsoluteNoise(0.05),
    # No weight of a fresh layer lies that far out, so a rate of 0 still moves nothing.
    "analog": AnalogNoise(0.1, clip=20),
    "rounding": Rounding((2, 3, 4), scale_gradient=True),
    "quantizer": Rounding(quantizer=lambda weight: (weight * 8).round() / 8),
    "own": DropWeights(0.3),
    "stateful": Tracking(),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
# Each further rounding would move its result again.
UNSTEADY = Rounding(quantizer=lambda weight: (weight * 16).round() / 24)
