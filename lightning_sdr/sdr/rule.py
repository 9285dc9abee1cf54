"""The rule's settings, its schedules and the first σ."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr._names import as_globs
from lightning_sdr.sdr.distributions import standardised

_ANNEALINGS: dict[str, Callable[[float, float, int], float]] = {
    "hyperbolic": lambda zeta, rate, epoch: zeta / (1 + rate * epoch),
    "exponential": lambda zeta, rate, epoch: zeta * math.exp(-rate * epoch),
    "power": lambda zeta, rate, epoch: zeta ** max(1, epoch),
    "constant": lambda zeta, rate, epoch: zeta,
}
_RAMP_START = 0.1


class Rule:
    """Checked settings. `WeightNoise` documents them and holds their defaults."""

    def __init__(
        self,
        *,
        beta: float,
        zeta: float,
        anneal: str,
        anneal_rate: float,
        early_layer_factor: float,
        sigma_init: str | float,
        distribution: str | Distribution,
        noise_ratio: float | None,
        ramp_epochs: int,
        include: str | Sequence[str] | None,
        exclude: str | Sequence[str] | None,
    ) -> None:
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
            raise ValueError(
                f"sigma_init must be 'reference', 'half_xavier' or a number, got {sigma_init!r}."
            )
        self.sigma_init = sigma_init
        self.fill_epsilon = standardised(distribution)
        if noise_ratio is not None:
            noise_ratio = check_number("noise_ratio", noise_ratio, 0, open_low=True)
        self.noise_ratio = noise_ratio
        self.ramp_epochs = check_integer("ramp_epochs", ramp_epochs, 0)
        if ramp_epochs and noise_ratio is None:
            raise ValueError(f"ramp_epochs={ramp_epochs} needs a noise_ratio to rise to.")
        self.include = as_globs("include", include)
        self.exclude = as_globs("exclude", exclude)

    def zeta_at(self, epoch: int) -> float:
        return _ANNEALINGS[self.anneal](self.zeta, self.anneal_rate, epoch)

    def ratio_at(self, epoch: int) -> float:
        assert self.noise_ratio is not None
        if epoch >= self.ramp_epochs:
            return self.noise_ratio
        risen = (1 - math.cos(math.pi * epoch / self.ramp_epochs)) / 2
        return self.noise_ratio * (_RAMP_START + (1 - _RAMP_START) * risen)

    def fill_first_sigma(self, sigma: Tensor, seed: int) -> Tensor:
        """Fill a contiguous tensor of the whole parameter's shape."""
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
