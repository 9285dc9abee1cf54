"""The stochastic delta rule as a Lightning callback."""

from collections.abc import Sequence

from torch.distributions import Distribution

from lightning_sdr.callbacks.statistics import SETTLE_BATCHES
from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback
from lightning_sdr.noise.rules.noise_ratio import paper_rule


class StochasticDeltaRule(WeightNoiseCallback):
    """Trains at weights μ + σ·ε, with σ ← ζ·(σ + β·|g|). Everything else sees μ.

    Args:
        beta: How much of the gradient's magnitude an update adds to σ.
        zeta: The share of σ that an update keeps in the first epoch, in (0, 1].
        updates_per_epoch: How often σ is updated; twice an epoch if no cadence is given.
        every_n_steps: The other cadence, in optimiser steps; 1 is every batch.
        anneal: How ζ falls: "hyperbolic", "exponential", "power" or "constant".
        anneal_rate: The rate of the hyperbolic and exponential falls.
        early_layer_factor: Multiplies ζ in the first half of the selected tensors.
        sigma_init: "reference", "half_xavier" or a constant.
        max_ratio: σ does not grow past this multiple of its tensor's rms. None is the paper.
        distribution: The law of ε: "gaussian", "uniform", "gamma", "beta", "lognormal",
            "binomial" or a `Distribution`. It is standardised to mean 0 and variance 1.
        noise_ratio: Makes the noise last. In each tensor of two or more dimensions, σ is this
            multiple of rms μ.
        ramp_epochs: Epochs over which the ratio rises from a tenth of `noise_ratio`.
        include: Globs of the parameter names to select; all by default.
        exclude: Globs of the parameter names to leave alone.
        frozen: Also perturb the selected parameters that need no gradient.
        start_step: Optimiser steps to take before the first draw.
        settle_batches: With `noise_ratio` and BatchNorm, the run's last batches that have no noise.
        seed: Seeds σ and ε; by default the run's seed.
        name: Tells two callbacks apart in logs, checkpoints and seeds; a second one needs it.
        log_histograms: Send a histogram of each σ to TensorBoard every epoch.
    """

    _state_name = "StochasticDeltaRule"
    _log_name = "sdr"
    _saves_rule = False

    def __init__(
        self,
        *,
        beta: float = 0.05,
        zeta: float = 0.7,
        updates_per_epoch: int | None = None,
        every_n_steps: int | None = None,
        anneal: str = "hyperbolic",
        anneal_rate: float = 0.1,
        early_layer_factor: float = 0.9,
        sigma_init: float | str = "reference",
        max_ratio: float | None = 0.2,
        distribution: str | Distribution = "gaussian",
        noise_ratio: float | None = None,
        ramp_epochs: int = 0,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        frozen: bool = False,
        start_step: int = 0,
        settle_batches: int = SETTLE_BATCHES,
        seed: int | None = None,
        name: str | None = None,
        log_histograms: bool = False,
    ) -> None:
        rule = paper_rule(
            noise_ratio,
            ramp_epochs,
            beta=beta,
            zeta=zeta,
            anneal=anneal,
            anneal_rate=anneal_rate,
            early_layer_factor=early_layer_factor,
            sigma_init=sigma_init,
            max_ratio=max_ratio,
            distribution=distribution,
        )
        super().__init__(
            rule,
            include=include,
            exclude=exclude,
            frozen=frozen,
            start_step=start_step,
            updates_per_epoch=updates_per_epoch,
            every_n_steps=every_n_steps,
            settle_batches=settle_batches,
            seed=seed,
            name=name,
            log_histograms=log_histograms,
        )
