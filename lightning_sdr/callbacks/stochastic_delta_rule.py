"""The stochastic delta rule as a Lightning callback."""

from dataclasses import dataclass, field

from typing_extensions import override

from lightning_sdr._docs import inherit_arguments
from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.noise_ratio import SdrArguments


@inherit_arguments
@dataclass(eq=False, repr=False)
class StochasticDeltaRule(WeightNoiseCallback, SdrArguments):
    """Trains at weights μ + σ·ε, with σ ← ζ·(σ + β·|g|) twice an epoch. All else sees μ."""

    rule: NoiseRule = field(init=False)
    evaluate_rounded: bool = field(default=False, init=False)
    _state_name = "StochasticDeltaRule"
    _log_name = "sdr"

    @override
    def __post_init__(self) -> None:
        self.rule = self.make_rule()
        super().__post_init__()
