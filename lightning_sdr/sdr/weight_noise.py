"""The stochastic delta rule for a hand-written training loop."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._seeding import run_seed
from lightning_sdr.sdr.engine import Engine
from lightning_sdr.sdr.rule import Rule


def _unwrapped(model: nn.Module) -> nn.Module:
    """Look through DDP and Fabric, so that names and `state_dict` are the model's own."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    inner = vars(model).get("_original_module", model._modules.get("_original_module"))
    return model if inner is None else _unwrapped(inner)


class WeightNoise:
    """Makes each selected weight a random variable μ + σ·ε, with σ ← ζ·(σ + β·|g|).

    Example::

        noise = WeightNoise(model)
        with noise.sampled():
            loss_fn(model(x), y).backward()
        noise.update(epoch=epoch)
        optimizer.step()

    Args:
        model: Its parameters are the means μ.
        beta: How much of the gradient's magnitude an update adds to σ.
        zeta: The share of σ that an update keeps in the first epoch, in (0, 1].
        anneal: How ζ falls: "hyperbolic", "exponential", "power" or "constant".
        anneal_rate: The rate of the hyperbolic and exponential falls.
        early_layer_factor: Multiplies ζ in the first half of the selected tensors.
        sigma_init: "reference", "half_xavier" or a constant.
        distribution: The law of ε: "gaussian", "uniform", "gamma", "beta", "lognormal",
            "binomial" or a `Distribution`. It is standardised to mean 0 and variance 1.
        noise_ratio: Makes the noise last. In each tensor of two or more dimensions, σ starts
            at this multiple of rms μ, and each update puts it back there.
        ramp_epochs: Epochs over which the ratio rises from a tenth of `noise_ratio`.
        include: Globs of the parameter names to select; all by default.
        exclude: Globs of the parameter names to leave alone.
        seed: Seeds σ and ε; by default the last `torch.manual_seed`. Give every process the
            same one: the rank is mixed into ε.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        beta: float = 0.05,
        zeta: float = 0.7,
        anneal: str = "hyperbolic",
        anneal_rate: float = 0.1,
        early_layer_factor: float = 0.9,
        sigma_init: str | float = "reference",
        distribution: str | Distribution = "gaussian",
        noise_ratio: float | None = None,
        ramp_epochs: int = 0,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        rule = Rule(
            beta=beta,
            zeta=zeta,
            anneal=anneal,
            anneal_rate=anneal_rate,
            early_layer_factor=early_layer_factor,
            sigma_init=sigma_init,
            distribution=distribution,
            noise_ratio=noise_ratio,
            ramp_epochs=ramp_epochs,
            include=include,
            exclude=exclude,
        )
        seed = run_seed() if seed is None else check_integer("seed", seed, 0)
        self._engine = Engine(_unwrapped(model), rule, seed)
        self._engine.select()

    @property
    def sigma(self) -> dict[str, Tensor]:
        """The live float32 σ of each parameter that has been trainable, by name."""
        return self._engine.sigma()

    def sampled(self) -> AbstractContextManager[None]:
        """Hold one draw in the parameters; run forward and backward inside."""
        return self._engine.sampled()

    def update(self, *, epoch: int = 0, grad_scale: float | Tensor = 1.0) -> None:
        """Apply the σ rule once, from `.grad` divided by `grad_scale`, before any clipping.

        A non-finite gradient skips the rule. A draw that is still held ends here.
        """
        if not isinstance(grad_scale, Tensor):
            grad_scale = check_number("grad_scale", grad_scale, 0, open_low=True)
        self._engine.epoch = check_integer("epoch", epoch, 0)
        self._engine.update(grad_scale)

    def summary(self) -> dict[str, float]:
        """Return `zeta`, `sigma_mean` and `noise_to_weight` (rms σ over rms μ)."""
        return self._engine.summary()

    def state_dict(self) -> dict[str, Any]:
        return self._engine.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._engine.load_state_dict(state_dict)
