"""The stochastic delta rule as a Lightning callback."""

from dataclasses import dataclass, field

from typing_extensions import override

from lightning_sdr._checks import check_not_reassigned
from lightning_sdr._docs import inherit_arguments
from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.delta import PaperArguments
from lightning_sdr.noise.rules.noise_ratio import SDR_ARGUMENTS, sdr_rule


@inherit_arguments
@dataclass(kw_only=True, eq=False, repr=False)
class StochasticDeltaRule(WeightNoiseCallback, PaperArguments):
    """Trains at weights μ + σ·ε, with σ ← ζ·(σ + β·|g|) twice an epoch. All else sees μ.

    Args:
        noise_ratio: Makes the noise last. In each tensor of two or more dimensions, σ is this
            multiple of rms μ.
        ramp_epochs: Epochs over which the ratio rises from a tenth of `noise_ratio`.
    """

    noise_ratio: float | None = None
    ramp_epochs: int = 0
    rule: NoiseRule = field(init=False)
    evaluate_rounded: bool = field(default=False, init=False)
    _state_name = "StochasticDeltaRule"
    _log_name = "sdr"

    @override
    def __post_init__(self) -> None:
        self.rule = sdr_rule(**{name: getattr(self, name) for name in SDR_ARGUMENTS})
        super().__post_init__()

    @override
    def __setattr__(self, name: str, value: object) -> None:
        check_not_reassigned(self, name, SDR_ARGUMENTS)
        super().__setattr__(name, value)
