"""The rules whose draw is μ + σ·ε."""

from abc import abstractmethod

from torch import Tensor
from typing_extensions import override

from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.distributions import Law, checked_law
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.weights import MASK_SIZE, Weights


def unless_masked(size: Tensor) -> Tensor:
    """A mask that the engine has not found yet silences the noise, instead of spreading."""
    return size.where(size < MASK_SIZE, 0.0)


class AdditiveNoise(NoiseRule):
    """A subclass says what σ is, and gets the fast draw."""

    def __init__(self, distribution: Law = "gaussian") -> None:
        self.distribution = checked_law(distribution)

    @abstractmethod
    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor: ...

    @override
    def perturb(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        self._add(Weights([weight], [context]))
        return None

    @override
    def perturb_all(self, weights: Weights) -> None:
        if type(self).perturb is AdditiveNoise.perturb:
            self._add(weights)
        else:
            super().perturb_all(weights)

    def _add(self, weights: Weights) -> None:
        sigmas = list(map(self.sigma, weights.tensors, weights.contexts))
        weights.add_noise(sigmas, self.distribution)
