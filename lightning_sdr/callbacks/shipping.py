"""What a callback does with the weights that it trained, whichever trainer ran it."""

import os
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import nn

from lightning_sdr.formats.pretrained import save_pretrained
from lightning_sdr.formats.torchao import to_torchao
from lightning_sdr.noise.deploy import exactly, round_weights
from lightning_sdr.noise.rules.base import NoiseRule


class Trained(NamedTuple):
    """`names` are those of the parameters that `rule` perturbed."""

    model: nn.Module
    rule: NoiseRule
    names: list[str]
    merge_lora: bool


class Shipping(ABC):
    @abstractmethod
    def _trained(self) -> Trained: ...

    def round_weights(self) -> list[str]:
        """Write `Rounding`'s values into the weights that it trained, and return their names."""
        model, rule, names, _ = self._trained()
        return round_weights(model, rule, include=exactly(names))

    def to_torchao(self) -> nn.Module:
        """Quantise those weights in place with torchao, and return the model."""
        model, rule, names, _ = self._trained()
        return to_torchao(model, rule, include=exactly(names))

    def save_pretrained(self, folder: str | os.PathLike[str], *, packed: bool = True) -> None:
        """Write the Hugging Face model with those weights rounded, and leave it as it was."""
        model, rule, names, _ = self._trained()
        save_pretrained(model, rule, folder, packed=packed, include=exactly(names))
