"""What `noise_ratio` means: relative noise in the matrices, and the paper's rule elsewhere."""

import warnings
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.context import Clock, RunLength, WeightContext
from lightning_sdr.noise.distributions import Law
from lightning_sdr.noise.rules.base import Gradients, NoiseRule
from lightning_sdr.noise.rules.delta import DeltaRule
from lightning_sdr.noise.rules.relative import RelativeNoise, risen
from lightning_sdr.noise.weights import Weights


class _Matrices(RelativeNoise):
    """Ramps over epochs, and stores its latest σ, as checkpoints of `noise_ratio` have one."""

    stores_sigma = True

    def __init__(self, ratio: float, ramp_epochs: int, distribution: Law) -> None:
        super().__init__(ratio, distribution=distribution)
        self.ramp_epochs = ramp_epochs

    @override
    def ratio_at(self, clock: Clock) -> float:
        return self.ratio * risen(clock.epochs / self.ramp_epochs if self.ramp_epochs else 1)

    @override
    def initial_state(self, weight: Tensor, context: WeightContext) -> dict[str, Tensor]:
        return {"sigma": super().sigma(weight, context)}

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        return context.state["sigma"]

    def _follow(self, weights: Weights, *, keep_edits: bool) -> None:
        for weight, context in zip(weights.tensors, weights.contexts, strict=True):
            sigma = context.state["sigma"]
            if not (keep_edits and sigma.dim() and sigma._version):
                context.state = self.initial_state(weight, context)

    @override
    def perturb_all(self, weights: Weights) -> None:
        self._follow(weights, keep_edits=True)
        super().perturb_all(weights)

    @override
    def update_all(self, weights: Weights, gradients: Gradients) -> None:
        self._follow(weights, keep_edits=False)


class NoiseRatio(DeltaRule):
    drains = False
    distorts_statistics = True
    remedy = "noise_ratio"

    def __init__(self, noise_ratio: float, ramp_epochs: int, **paper: Any) -> None:
        super().__init__(**paper)
        self.noise_ratio = check_number("noise_ratio", noise_ratio, 0, open_low=True)
        self.ramp_epochs = ramp_epochs
        self._matrices = _Matrices(self.noise_ratio, ramp_epochs, self.distribution)

    @override
    def rule_for(self, dims: int) -> NoiseRule:
        return self._matrices if dims > 1 else self

    @override
    def begin(self, run: RunLength) -> None:
        ramp = f"ramp_epochs={self.ramp_epochs}"
        if run.epochs is not None and self.ramp_epochs > run.epochs:
            reached = self._matrices.ratio_at(Clock(0, epochs=run.epochs))
            problem = (
                f"{ramp} is longer than the run of {run.epochs:.3g} epochs, so the ratio will "
                f"reach only {reached:.2g} of {self.noise_ratio:g}"
            )
        elif self.ramp_epochs and run.batches_per_epoch is None and run != RunLength():
            problem = f"{ramp} moves only between epochs, as the training data has no length"
        else:
            return
        warnings.warn(f"{problem}; RelativeNoise's ramp is a share of the run.", stacklevel=2)


def paper_rule(noise_ratio: float | None = None, ramp_epochs: int = 0, **paper: Any) -> NoiseRule:
    """Make the rule that the arguments of `StochasticDeltaRule` and `WeightNoise` describe."""
    ramp_epochs = check_integer("ramp_epochs", ramp_epochs, 0)
    if noise_ratio is not None:
        return NoiseRatio(noise_ratio, ramp_epochs, **paper)
    if ramp_epochs:
        raise RefusalError(f"ramp_epochs={ramp_epochs} needs a noise_ratio to rise to.")
    return DeltaRule(**paper)
