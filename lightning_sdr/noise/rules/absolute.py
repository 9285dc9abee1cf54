"""One fixed σ."""

import torch
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_number
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.epsilon import checked_law
from lightning_sdr.noise.rules.base import AdditiveNoise


class AbsoluteNoise(AdditiveNoise):
    """Adds noise of one standard deviation to every selected weight, as speech recognition does.

    Args:
        sigma: That standard deviation.
        distribution: The law of ε, as for `DeltaRule`.
    """

    reach = "element"
    remedy = "sigma"
    _fixed = ("distribution",)

    def __init__(self, sigma: float, *, distribution: str | Distribution = "gaussian") -> None:
        self.distribution = checked_law(distribution)
        self._sigma = check_number("sigma", sigma, 0)

    @override
    def __setattr__(self, name: str, value: object) -> None:
        # The argument shares its name with the method, which an assignment would replace.
        if name == "sigma":
            name, value = "_sigma", check_number("sigma", value, 0)
        super().__setattr__(name, value)

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        return torch.full((), self._sigma, dtype=torch.float32, device=weight.device)

    @override
    def __repr__(self) -> str:
        return f"{type(self).__name__}(sigma={self._sigma}, distribution={self.distribution!r})"
