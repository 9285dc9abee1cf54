"""The rules whose draw is μ + σ·ε."""

from typing import cast

from torch import Tensor
from typing_extensions import override

from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.distributions import Law
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.weights import Weights


class AdditiveNoise(NoiseRule):
    """A subclass says what σ is, and gets the fast draw."""

    distribution: Law
    batched = True

    @override
    def perturb(self, weight: Tensor, context: WeightContext) -> Tensor | None:
        AdditiveNoise.perturb_all(self, Weights([weight], [context]))
        return None

    @override
    def perturb_all(self, weights: Weights) -> None:
        # A draw that is made again reuses its σ, which may have taken all processes to find.
        if not weights.again:
            for context, sigma in zip(weights.contexts, self.sigma_all(weights), strict=True):
                context.drawn_sigma, context.is_random = sigma, True
        sigmas = [context.drawn_sigma for context in weights.contexts]
        weights.add_noise(cast(list[Tensor], sigmas), self.distribution)
