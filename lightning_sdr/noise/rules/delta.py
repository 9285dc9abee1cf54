"""The stochastic delta rule of Frazier-Logue and Hanson."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr._docs import inherit_arguments
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed
from lightning_sdr.noise.context import Clock, WeightContext
from lightning_sdr.noise.distributions import checked_law
from lightning_sdr.noise.rules.additive import AdditiveNoise
from lightning_sdr.noise.rules.base import Gradients
from lightning_sdr.noise.weights import Weights

_ANNEALINGS: dict[str, Callable[[float, float, int], float]] = {
    "hyperbolic": lambda zeta, rate, epoch: zeta / (1 + rate * epoch),
    "exponential": lambda zeta, rate, epoch: zeta * math.exp(-rate * epoch),
    "power": lambda zeta, rate, epoch: zeta ** max(1, epoch),
    "constant": lambda zeta, rate, epoch: zeta,
}
_MAX_RATIO = 0.2
_FULL_CEILING_EPOCHS, _MOST_HALVINGS = 3, 30


@dataclass(eq=False, repr=False)
class PaperArguments:
    """The paper's arguments, declared once for the rule, the callback and `WeightNoise`.

    Args:
        beta: How much of the gradient's magnitude an update adds to σ.
        zeta: The share of σ that an update keeps in the first epoch, in (0, 1].
        anneal: How ζ falls: "hyperbolic", "exponential", "power" or "constant".
        anneal_rate: The rate of the hyperbolic and exponential falls.
        early_layer_factor: Multiplies ζ in the first half of the selected tensors.
        sigma_init: "reference", "half_xavier" or a constant.
        max_ratio: σ does not grow past this multiple of its tensor's rms, and the "reference"
            start lies below it. It halves in each epoch after the third. None is the paper.
        distribution: The law of ε: "gaussian", "uniform", "gamma", "beta", "lognormal",
            "binomial" or a `Distribution`. It is standardised to mean 0 and variance 1.
    """

    beta: float = 0.05
    zeta: float = 0.7
    _: KW_ONLY
    anneal: str = "hyperbolic"
    anneal_rate: float = 0.1
    early_layer_factor: float = 0.9
    sigma_init: float | str = "reference"
    max_ratio: float | None = _MAX_RATIO
    distribution: str | Distribution = "gaussian"


@inherit_arguments
@dataclass(eq=False, repr=False)
class DeltaRule(PaperArguments, AdditiveNoise):
    """The paper's rule: each weight has its own σ, and an update makes it ζ·(σ + β·|g|)."""

    reach = "element"
    updates_per_epoch = 2
    drains = stores_sigma = True
    distorts_statistics = False
    remedy = "sigma_init or max_ratio, or set noise_ratio"

    def __post_init__(self) -> None:
        self.distribution = checked_law(self.distribution)
        self.beta = check_number("beta", self.beta, 0)
        self.zeta = check_number("zeta", self.zeta, 0, 1, open_low=True)
        check_choice("anneal", self.anneal, _ANNEALINGS)
        self.anneal_rate = check_number("anneal_rate", self.anneal_rate, 0)
        self.early_layer_factor = check_number(
            "early_layer_factor", self.early_layer_factor, 0, 1, open_low=True
        )
        if not isinstance(first := self.sigma_init, str):
            self.sigma_init = check_number("sigma_init", first, 0)
        elif first not in ("reference", "half_xavier"):
            raise RefusalError(
                f"sigma_init must be 'reference', 'half_xavier' or a number, got {first!r}."
            )
        if self.max_ratio is not None:
            self.max_ratio = check_number("max_ratio", self.max_ratio, 0, open_low=True)

    def zeta_at(self, clock: Clock, early: bool = False) -> float:
        zeta = _ANNEALINGS[self.anneal](self.zeta, self.anneal_rate, int(clock.epochs))
        return self.early_layer_factor * zeta if early else zeta

    def ceiling_at(self, clock: Clock) -> float | None:
        # A run that began without a ceiling goes on so, unless the user has chosen one.
        if self.max_ratio is None or (clock.unbounded and self.max_ratio == _MAX_RATIO):
            return None
        # The ceiling drains too, or large gradients would hold σ at it to the end.
        halvings = min(max(0, int(clock.epochs) + 1 - _FULL_CEILING_EPOCHS), _MOST_HALVINGS)
        return self.max_ratio * 0.5**halvings

    @override
    def initial_state(self, weight: Tensor, context: WeightContext) -> dict[str, Tensor]:
        sigma = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
        self._fill_first(sigma, derive_seed(context.clock.seed, "sigma", context.name))
        if self.sigma_init == "reference" and (ratio := self.ceiling_at(context.clock)):
            (ceiling,) = Weights([weight], [context]).rms(ratio)
            sigma.mul_((ceiling / sigma.max()).clamp_(max=1)).clamp_(max=ceiling)
        if context.padding_row is not None:
            sigma[context.padding_row] = 0
        return {"sigma": sigma}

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
    def sigma_all(self, weights: Weights) -> list[Tensor]:
        return [context.state["sigma"] for context in weights.contexts]

    @override
    def update(self, weight: Tensor, gradient: Tensor, context: WeightContext) -> None:
        sigma, zeta = context.state["sigma"], self.zeta_at(context.clock, context.early)
        grown = zeta * (sigma + self.beta * gradient.abs().float())
        if ratio := self.ceiling_at(context.clock):
            # A σ that began above the ceiling drains as it would with no gradient.
            grown.clamp_(max=(zeta * sigma).clamp_(min=Weights([weight], [context]).rms(ratio)[0]))
        if context.padding_row is not None:
            grown[context.padding_row] = 0
        sigma.copy_(grown)

    @override
    def update_all(self, weights: Weights, gradients: Gradients, scale: float | Tensor) -> None:
        sigmas, ratio = DeltaRule.sigma_all(self, weights), self.ceiling_at(weights.clock)
        zetas = [self.zeta_at(weights.clock, early) for early in (False, True)]
        ceilings, nothing = weights.rms(ratio) if ratio else [], sigmas[0].new_zeros(())
        given = [nothing if gradient is None else gradient for gradient in gradients]
        for chunk in weights.chunks:
            own = chunk.of(sigmas)
            kept = [zetas[weights.contexts[piece.tensor].early] for piece in chunk.pieces]
            limits = torch._foreach_mul(own, kept) if ratio else ()
            chunk.gather(given, torch.float32).abs_().mul_(self.beta / scale)
            torch._foreach_add_(own, chunk.scratch(torch.float32)[1])
            torch._foreach_mul_(own, kept)
            if ratio:
                torch._foreach_clamp_min_(limits, chunk.of(ceilings))
                torch._foreach_clamp_max_(own, limits)
        for sigma, context in zip(sigmas, weights.contexts, strict=True):
            if context.padding_row is not None:
                sigma[context.padding_row].zero_()

    @override
    def drained_below(self, clock: Clock) -> float | None:
        # By the third epoch only large gradients keep σ near its ceiling.
        bounded = self.ceiling_at(clock) and self.drains and clock.epochs >= 2
        return self.max_ratio / 2 if self.max_ratio and bounded else None

    @override
    def figures(self, clock: Clock) -> dict[str, float]:
        return {"zeta": self.zeta_at(clock)}
