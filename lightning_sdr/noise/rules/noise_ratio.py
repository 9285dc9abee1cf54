"""What `noise_ratio` means: relative noise in the matrices, and the paper's rule elsewhere."""

import math
import warnings
from dataclasses import dataclass, fields

from typing_extensions import override

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.context import Clock, Position
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.delta import DeltaRule, PaperArguments
from lightning_sdr.noise.rules.relative import RelativeNoise, risen


class RampOverEpochs(RelativeNoise):
    epochs = 0

    @override
    def ratio_at(self, clock: Clock) -> float:
        return self.ratio * risen(clock.epochs / self.epochs if self.epochs else 1)

    @override
    def begin(self, position: Position) -> None:
        ramp, run = f"ramp_epochs={self.epochs}", position.total / position.per_epoch
        if self.epochs and math.isinf(position.per_epoch):
            problem = f"{ramp} moves only between epochs, as the training data has no length"
        elif self.epochs > run:
            problem = (
                f"{ramp} is longer than the run of {run:.3g} epochs, so the ratio will "
                f"reach only {self.ratio_at(Clock(0, epochs=run)):.2g} of {self.ratio:g}"
            )
        else:
            return
        warnings.warn(f"{problem}; RelativeNoise's ramp is a share of the run.", stacklevel=2)


class NoiseRatio(DeltaRule):
    matrices: RampOverEpochs
    drains = False
    distorts_statistics = True
    remedy = "noise_ratio"

    @override
    def rule_for(self, dims: int) -> NoiseRule:
        return self.matrices if dims > 1 else self

    @override
    def begin(self, position: Position) -> None:
        self.matrices.begin(position)

    @override
    def describe(self) -> dict[str, object]:
        return {"name": DeltaRule.__name__}  # A run may resume with or without `noise_ratio`.


@dataclass(kw_only=True, eq=False, repr=False)
class SdrArguments(PaperArguments):
    """The paper's arguments, and the two that make its noise last.

    Args:
        noise_ratio: Makes the noise last. In each tensor of two or more dimensions, σ is this
            multiple of rms μ.
        ramp_epochs: Epochs over which the ratio rises from a tenth of `noise_ratio`.
    """

    noise_ratio: float | None = None
    ramp_epochs: int = 0

    def make_rule(self) -> DeltaRule:
        paper = {field.name: getattr(self, field.name) for field in fields(PaperArguments)}
        epochs = check_integer("ramp_epochs", self.ramp_epochs, 0)
        if self.noise_ratio is None:
            if epochs:
                raise RefusalError(f"ramp_epochs={epochs} needs a noise_ratio to rise to.")
            return DeltaRule(**paper)
        ratio = check_number("noise_ratio", self.noise_ratio, 0, open_low=True)
        rule = NoiseRatio(**paper)
        rule.matrices = RampOverEpochs(ratio, distribution=rule.distribution)
        rule.matrices.epochs = epochs
        return rule
