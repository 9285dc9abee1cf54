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
from lightning_sdr.noise.epsilon import checked_law
from lightning_sdr.noise.rules.base import AdditiveNoise

_ANNEALINGS: dict[str, Callable[[float, float, int], float]] = {
    "hyperbolic": lambda zeta, rate, epoch: zeta / (1 + rate * epoch),
    "exponential": lambda zeta, rate, epoch: zeta * math.exp(-rate * epoch),
    "power": lambda zeta, rate, epoch: zeta ** max(1, epoch),
    "constant": lambda zeta, rate, epoch: zeta,
}
# A draw's σ is at most this many times the rms of its tensor's last optimiser step.
MOST_STEPS = 3.0


@dataclass(eq=False, repr=False)
class PaperArguments:
    """The paper's arguments, declared once for the rule, the callback and `WeightNoise`.

    Args:
        beta: How much of the gradient's magnitude an update adds to σ.
        zeta: The share of σ that an update keeps in the first epoch, in (0, 1].
        anneal: What ζ is in epoch e, counted from 0: "hyperbolic" is ζ/(1 + λe), "exponential" is
            ζ·exp(−λe), "power" is ζ^max(1, e), and "constant" is ζ.
        anneal_rate: That λ.
        early_layer_factor: Multiplies ζ in the first half of the selected tensors, in the order of
            their registration.
        sigma_init: The first σ. "reference" is a normal sample rescaled to span 0 to ½·√(2/numel),
            as in the authors' code. "half_xavier" is half the magnitude of a Xavier-normal sample,
            as in their paper, which is too large for a trained model. That or a constant is drawn
            as given, whatever `max_ratio` says, while it drains.
        max_ratio: A draw's σ is at most this share of its weight's magnitude, and at most three
            times the rms of its tensor's last optimiser step. None is the paper, with no bound.
        distribution: The law of ε: "gaussian", "uniform", "gamma" (shape 2), "beta" (2, 5),
            "lognormal" (scale 0.5), "binomial" (±1) or a scalar `Distribution`. It is standardised
            to mean 0 and variance 1. A named law is a table of 65,536 quantiles, so the Gaussian
            ends at ±4.33; `Normal(0.0, 1.0)` has full tails, and is slower.
    """

    beta: float = 0.05
    zeta: float = 0.7
    _: KW_ONLY
    anneal: str = "hyperbolic"
    anneal_rate: float = 0.1
    early_layer_factor: float = 0.9
    sigma_init: float | str = "reference"
    max_ratio: float | None = 0.2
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
    _fixed = ("sigma_init", "distribution")

    def __post_init__(self) -> None:
        checked_law(self.distribution)
        self.beta = check_number("beta", self.beta, 0)
        self.zeta = check_number("zeta", self.zeta, 0, 1, open_low=True)
        check_choice("anneal", self.anneal, _ANNEALINGS)
        self.anneal_rate = check_number("anneal_rate", self.anneal_rate, 0)
        self.early_layer_factor = check_number(
            "early_layer_factor", self.early_layer_factor, 0, 1, open_low=True
        )
        if not isinstance(first := self.sigma_init, str):
            check_number("sigma_init", first, 0)
        elif first not in ("reference", "half_xavier"):
            raise RefusalError(
                f"sigma_init must be 'reference', 'half_xavier' or a number, got {first!r}."
            )
        if self.max_ratio is not None:
            self.max_ratio = check_number("max_ratio", self.max_ratio, 0, open_low=True)

    def zeta_at(self, clock: Clock, early: bool = False) -> float:
        """Return ζ as annealed at this time. Pass `context.early`, for `early_layer_factor`."""
        zeta = _ANNEALINGS[self.anneal](self.zeta, self.anneal_rate, int(clock.epochs))
        return self.early_layer_factor * zeta if early else zeta

    @override
    def sigma(self, weight: Tensor, context: WeightContext) -> Tensor:
        return context.state["sigma"]

    @override
    def bounded(self, sigma: Tensor, weight: Tensor, context: WeightContext) -> Tensor:
        if self.max_ratio is None or not context.state:
            return sigma
        # The first bound keeps each weight's sign. The second keeps the noise near the size of
        # the optimiser's own, whatever the scale of the loss.
        bound = weight.abs().float().mul_(self.max_ratio)
        bound.clamp_max_(MOST_STEPS * math.sqrt(context.state["squared_step"]))
        if self.sigma_init != "reference":
            bound.clamp_min_(float(context.state["chosen_sigma"]))
        return bound.clamp_max_(sigma)

    @override
    def update(self, weight: Tensor, gradient: Tensor, context: WeightContext) -> None:
        sigma, zeta = context.state["sigma"], self.zeta_at(context.clock, context.early)
        sigma.add_(gradient.abs().float().mul_(self.beta)).mul_(zeta)
        context.state["chosen_sigma"].mul_(zeta)
        if context.padding_row is not None:
            sigma[context.padding_row] = 0

    @override
    def initial_state(self, weight: Tensor, context: WeightContext) -> dict[str, Tensor]:
        sigma = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
        self._fill_first(sigma, derive_seed(context.clock.seed, "sigma", context.name))
        if context.padding_row is not None:
            sigma[context.padding_row] = 0
        return {"sigma": sigma}

    def _fill_first(self, sigma: Tensor, seed: int) -> Tensor:
        if not isinstance(self.sigma_init, str):
            return sigma.fill_(self.sigma_init)
        sigma.normal_(generator=torch.Generator(sigma.device).manual_seed(seed))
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
    def complete_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """`chosen_sigma` is what is left of the largest first σ, if the user chose those."""
        if (sigma := state.get("sigma")) is None:
            return state
        chosen = sigma.new_zeros(()) if self.sigma_init == "reference" else sigma.max()
        return {"squared_step": sigma.new_zeros(()), "chosen_sigma": chosen} | state

    @override
    def follows_steps(self) -> bool:
        return self.max_ratio is not None

    @override
    def figures(self, clock: Clock) -> dict[str, float]:
        return {"zeta": self.zeta_at(clock)}
