"""What users may ask of a weight-noise callback, whichever trainer runs it."""

from abc import abstractmethod
from contextlib import AbstractContextManager

from torch import Tensor

from lightning_sdr.callbacks.shipping import Shipping, Trained
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.selection import Selection


class NoiseAccess(Shipping):
    _selection: Selection

    @property
    @abstractmethod
    def _noise(self) -> Engine: ...

    @property
    def rule(self) -> NoiseRule:
        return self._selection.rule

    @property
    def sigma(self) -> dict[str, Tensor]:
        """The float32 σ of each parameter that has one, by name. `DeltaRule`'s is live."""
        return self._noise.sigma()

    def sampled(self) -> AbstractContextManager[None]:
        """Hold one draw in the parameters. It does not disturb the training draws."""
        return self._noise.sampled()

    def summary(self) -> dict[str, float]:
        """Return the rule's figures; with a σ, `sigma_mean` and `noise_to_weight` among them."""
        return self._noise.summary()

    def _trained(self) -> Trained:
        self._noise.refresh()
        return Trained(self._noise.model, self.rule, self._noise.perturbed_names(), False)
