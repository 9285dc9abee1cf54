"""One fixed σ."""

import torch
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_number
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.distributions import checked_law
from lightning_sdr.noise.rules.additive import AdditiveNoise
from lightning_sdr.noise.weights import Weights


class AbsoluteNoise(AdditiveNoise):
    """Adds noise of one standard deviation to every selected weight, as speech recognition does.

    Args:
        sigma: That standard deviation.
        distribution: The law of ε, as for `DeltaRule`.
    """

    reach = "element"
    remedy = "sigma"

    def __init__(self, sigma: float, *, distribution: str | Distribution = "gaussian") -> None:
        self.distribution = checked_law(distribution)
        self._sigma = check_number("sigma", sigma, 0)

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        return torch.full((), self._sigma, dtype=torch.float32, device=weight.device)

    @override
    def sigma_all(self, weights: Weights) -> list[Tensor]:
        return [self.sigma(*next(iter(weights)))] * len(weights.tensors)

    @override
    def __repr__(self) -> str:
        return f"{type(self).__name__}(sigma={self._sigma}, distribution={self.distribution!r})"
