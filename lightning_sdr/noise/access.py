"""What users may ask of a weight-noise callback, or of `WeightNoise`."""

from contextlib import AbstractContextManager

from torch import Tensor

from lightning_sdr.noise import sigmas
from lightning_sdr.noise.memory import untracked
from lightning_sdr.noise.step import Step


class NoiseAccess:
    _step: Step

    @property
    def sigma(self) -> dict[str, Tensor]:
        """The float32 σ of each parameter that has one, by name. `DeltaRule`'s is live."""
        if self._step.model is None and self._step.loaded is not None:
            return dict(self._step.loaded["sigma"])
        engine = self._step.engine
        slots = engine.refresh()
        with untracked():
            found = sigmas.by_name(engine.banks) if engine.rule.uses("sigma") else {}
        # A parameter that was frozen keeps the σ that it had.
        stored = {s.name: s.state_tensor("sigma") for s in slots if engine.rule.stores_sigma}
        each = ((slot.name, found.get(slot.name, stored.get(slot.name))) for slot in slots)
        return {name: sigma for name, sigma in each if sigma is not None}

    def sampled(self) -> AbstractContextManager[None]:
        """Hold one draw in the parameters. It does not disturb the training draws."""
        return self._step.holding(self._step.next_sample())

    def exact(self) -> AbstractContextManager[None]:
        """Inside a step: hold the exact weights μ for this block, and then the same draw again."""
        return self._step.exact()

    def summary(self) -> dict[str, float]:
        """Return the rule's figures; with a σ, `sigma_mean` and `noise_to_weight` among them."""
        return self._step.summary()
