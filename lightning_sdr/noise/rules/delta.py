"""The stochastic delta rule of Frazier-Logue and Hanson."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed
from lightning_sdr.noise.context import Clock, WeightContext
from lightning_sdr.noise.rules.additive import AdditiveNoise
from lightning_sdr.noise.rules.base import Gradients
from lightning_sdr.noise.weights import Weights

_ANNEALINGS: dict[str, Callable[[float, float, int], float]] = {
    "hyperbolic": lambda zeta, rate, epoch: zeta / (1 + rate * epoch),
    "exponential": lambda zeta, rate, epoch: zeta * math.exp(-rate * epoch),
    "power": lambda zeta, rate, epoch: zeta ** max(1, epoch),
    "constant": lambda zeta, rate, epoch: zeta,
}


class DeltaRule(AdditiveNoise):
    """The paper's rule: each weight has its own σ, and an update makes it ζ·(σ + β·|g|).

    Args:
        beta: How much of the gradient's magnitude an update adds to σ.
        zeta: The share of σ that an update keeps in the first epoch, in (0, 1].
        anneal: How ζ falls: "hyperbolic", "exponential", "power" or "constant".
        anneal_rate: The rate of the hyperbolic and exponential falls.
        early_layer_factor: Multiplies ζ in the first half of the selected tensors.
        sigma_init: "reference", "half_xavier" or a constant.
        max_ratio: σ does not grow past this multiple of its tensor's rms. None is the paper.
        distribution: The law of ε: "gaussian", "uniform", "gamma", "beta", "lognormal",
            "binomial" or a `Distribution`. It is standardised to mean 0 and variance 1.
    """

    reach = "element"
    updates_per_epoch = 2
    drains = stores_sigma = True
    distorts_statistics = False
    remedy = "beta or sigma_init, or set noise_ratio"

    def __init__(
        self,
        beta: float = 0.05,
        zeta: float = 0.7,
        *,
        anneal: str = "hyperbolic",
        anneal_rate: float = 0.1,
        early_layer_factor: float = 0.9,
        sigma_init: float | str = "reference",
        max_ratio: float | None = 0.2,
        distribution: str | Distribution = "gaussian",
    ) -> None:
        super().__init__(distribution)
        self.beta = check_number("beta", beta, 0)
        self.zeta = check_number("zeta", zeta, 0, 1, open_low=True)
        check_choice("anneal", anneal, _ANNEALINGS)
        self.anneal = anneal
        self.anneal_rate = check_number("anneal_rate", anneal_rate, 0)
        self.early_layer_factor = check_number(
            "early_layer_factor", early_layer_factor, 0, 1, open_low=True
        )
        if not isinstance(sigma_init, str):
            sigma_init = check_number("sigma_init", sigma_init, 0)
        elif sigma_init not in ("reference", "half_xavier"):
            raise RefusalError(
                f"sigma_init must be 'reference', 'half_xavier' or a number, got {sigma_init!r}."
            )
        self.sigma_init = sigma_init
        if max_ratio is not None:
            max_ratio = check_number("max_ratio", max_ratio, 0, open_low=True)
        self.max_ratio = max_ratio

    def zeta_at(self, clock: Clock) -> float:
        return _ANNEALINGS[self.anneal](self.zeta, self.anneal_rate, int(clock.epochs))

    @override
    def initial_state(self, weight: Tensor, context: WeightContext) -> dict[str, Tensor]:
        sigma = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
        self._fill_first(sigma, derive_seed(context.clock.seed, "sigma", context.name))
        if self.sigma_init == "reference" and self.max_ratio is not None:
            sigma.mul_((self._ceiling(weight) / sigma.max()).clamp_(max=1))
        if context.padding_row is not None:
            sigma[context.padding_row] = 0
        return {"sigma": sigma}

    def _ceiling(self, weight: Tensor) -> Tensor:
        return weight.float().square().mean().sqrt() * (self.max_ratio or 0)

    def _fill_first(self, sigma: Tensor, seed: int) -> Tensor:
        if not isinstance(self.sigma_init, str):
            return sigma.fill_(self.sigma_init)
        device = "cpu" if sigma.is_meta else sigma.device
        sigma.normal_(generator=torch.Generator(device).manual_seed(seed))
        shape, count = sigma.shape, sigma.numel()
        if self.sigma_init == "half_xavier":
            fans = count // shape[0] + count // shape[1] if len(shape) > 1 else 2 * count
            return sigma.abs_().mul_(math.sqrt(2 / fans) / 2)
        top = math.sqrt(2 / count) / 2
        if count == 1:
            return sigma.fill_(top / 2)
        low, high = sigma.aminmax()
        return sigma.sub_(low).mul_(top / (high - low))

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        return context.state["sigma"]

    @override
    def update_all(self, weights: Weights, gradients: Gradients) -> None:
        (scratch, chunks), contexts = weights.packed, weights.contexts

        def unless_overflowed(value: float, otherwise: float) -> Tensor:
            # A tensor carries the decision to skip, since a branch would wait for the device.
            return torch.where(gradients.finite, value, otherwise).to(scratch.device, torch.float32)

        beta = unless_overflowed(self.beta, 0.0) / gradients.scale
        sigmas = [context.state["sigma"] for context in contexts]
        given = [
            scratch.new_zeros(()).expand_as(sigma) if gradient is None else gradient
            for gradient, sigma in zip(gradients.tensors, sigmas, strict=True)
        ]
        before = [] if self.max_ratio is None else [sigma.clone() for sigma in sigmas]
        for chunk in chunks:
            torch._foreach_copy_(chunk.views, chunk.of(given))
            scratch[: chunk.size].abs_().nan_to_num_(0.0, 0.0).mul_(beta)
            torch._foreach_add_(chunk.of(sigmas), chunk.views)
        zeta = self.zeta_at(contexts[0].clock)
        for early, factor in ((True, self.early_layer_factor), (False, 1.0)):
            if alike := [context.state["sigma"] for context in contexts if context.early is early]:
                torch._foreach_mul_(alike, unless_overflowed(factor * zeta, 1.0))
        for old, (weight, context) in zip(before, weights, strict=False):
            old.mul_(unless_overflowed(zeta * (self.early_layer_factor if context.early else 1), 1))
            context.state["sigma"].clamp_(max=old.clamp_(min=self._ceiling(weight)))
        for context in contexts:
            if context.padding_row is not None:
                context.state["sigma"][context.padding_row].zero_()

    @override
    def figures(self, clock: Clock) -> dict[str, float]:
        return {"zeta": self.zeta_at(clock)}
