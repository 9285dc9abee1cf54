"""What `noise_ratio` means: relative noise in the matrices, and the paper's rule elsewhere."""

import math
import warnings
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.context import Clock, Position, WeightContext
from lightning_sdr.noise.rules.delta import DeltaRule, PaperArguments
from lightning_sdr.noise.rules.relative import risen

SDR_ARGUMENTS = (*(field.name for field in fields(PaperArguments)), "noise_ratio", "ramp_epochs")


def sdr_rule(noise_ratio: float | None = None, ramp_epochs: int = 0, **paper: Any) -> DeltaRule:
    """Make the rule that the arguments of `StochasticDeltaRule` or `WeightNoise` describe."""
    epochs = check_integer("ramp_epochs", ramp_epochs, 0)
    if noise_ratio is not None:
        ratio = check_number("noise_ratio", noise_ratio, 0, open_low=True)
        return NoiseRatio(**paper, ratio=ratio, ramp_epochs=epochs)
    if epochs:
        raise RefusalError(f"ramp_epochs={epochs} needs a noise_ratio to rise to.")
    return DeltaRule(**paper)


@dataclass(kw_only=True, eq=False, repr=False)
class NoiseRatio(DeltaRule):
    """A matrix has no state: its σ follows from its weights."""

    ratio: float
    ramp_epochs: int
    reach = "rms"
    drains = False
    distorts_statistics = True
    remedy = "noise_ratio"

    def ratio_at(self, clock: Clock) -> float:
        return self.ratio * risen(clock.epochs / self.ramp_epochs if self.ramp_epochs else 1)

    @override
    def initial_state(self, weight: Tensor, context: WeightContext) -> dict[str, Tensor]:
        return super().initial_state(weight, context) if weight.dim() < 2 else {}

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        if context.state:
            return super().sigma(weight, context)
        return context.rms(weight) * self.ratio_at(context.clock)

    @override
    def update(self, weight: Tensor, gradient: Tensor, context: WeightContext) -> None:
        if context.state:
            super().update(weight, gradient, context)

    @override
    def begin(self, position: Position) -> None:
        ramp, run = f"ramp_epochs={self.ramp_epochs}", position.total / position.per_epoch
        if self.ramp_epochs and math.isinf(position.per_epoch):
            problem = f"{ramp} moves only between epochs, as the training data has no length"
        elif self.ramp_epochs > run:
            problem = (
                f"{ramp} is longer than the run of {run:.3g} epochs, so the ratio will "
                f"reach only {self.ratio_at(Clock(0, epochs=run)):.2g} of {self.ratio:g}"
            )
        else:
            return
        warnings.warn(f"{problem}; RelativeNoise's ramp is a share of the run.", stacklevel=2)

    @override
    def describe(self) -> dict[str, object]:
        return {"name": DeltaRule.__name__}  # A run may resume with or without `noise_ratio`.
