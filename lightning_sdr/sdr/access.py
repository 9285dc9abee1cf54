"""What users may ask of a weight-noise callback, whichever trainer runs it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from torch import Tensor, nn

from lightning_sdr.sdr import deploy
from lightning_sdr.sdr.engine import Engine
from lightning_sdr.sdr.rules.base import NoiseRule
from lightning_sdr.sdr.selection import Selection


class NoiseAccess(ABC):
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

    def _trained(self) -> list[str]:
        self._noise.refresh()
        return deploy.exactly(self._noise.perturbed_names())

    def round_weights(self) -> list[str]:
        """Write `Rounding`'s values into the weights that it trained, and return their names."""
        return deploy.round_weights(self._noise.model, self.rule, include=self._trained())

    def to_torchao(self) -> nn.Module:
        """Quantise those weights in place with torchao, and return the model."""
        return deploy.to_torchao(self._noise.model, self.rule, include=self._trained())
