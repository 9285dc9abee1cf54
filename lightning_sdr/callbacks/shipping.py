"""What a callback does with the weights that it trained, whichever trainer ran it."""

import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import nn

from lightning_sdr.formats.floats import exactly, round_weights
from lightning_sdr.formats.integers import integer_weights
from lightning_sdr.formats.merging import merged
from lightning_sdr.formats.pretrained import write_folder
from lightning_sdr.formats.torchao import to_torchao
from lightning_sdr.noise.rules.base import NoiseRule


class Trained(NamedTuple):
    """`names` are those of the parameters that `rule` perturbed."""

    model: nn.Module
    rule: NoiseRule
    names: list[str]
    merge_lora: bool


def _merged(model: nn.Module, wanted: bool, *, keep: bool) -> AbstractContextManager[list[Any]]:
    return merged(model, keep=keep) if wanted else nullcontext([])


class Shipping(ABC):
    @abstractmethod
    def _trained(self) -> Trained: ...

    @abstractmethod
    def _trained_alongside(self) -> list[Trained]:
        """The other callbacks of the same run whose rounding was part of its evaluation."""

    def round_weights(self) -> list[str]:
        """Write `Rounding`'s values into the weights that it trained, and return their names.

        With `merge_lora`, each adapter first moves into its base, and adds nothing afterwards.
        """
        model, rule, names, merge_lora = self._trained()
        with _merged(model, merge_lora, keep=True):
            return round_weights(model, rule, include=exactly(names))

    def to_torchao(self) -> nn.Module:
        """Round those weights in place as torchao's integer tensors, and return the model."""
        model, rule, names, merge_lora = self._trained()
        with _merged(model, merge_lora, keep=True) as layers:
            to_torchao(model, rule, include=exactly(names))
        for layer in layers:  # Or peft's merge would try to write to the integers.
            if not any(layer.lora_bias.values()):
                layer.merged_adapters += layer.active_adapters
        return model

    def save_pretrained(self, folder: str | os.PathLike[str], *, packed: bool = True) -> None:
        """Write the Hugging Face model as it was evaluated, and leave it as it was.

        See the function `save_pretrained`. If several callbacks rounded the model, the folder holds
        the values of all, and packs those of the one that rounded the most weights.
        """
        parts = [self._trained(), *self._trained_alongside()]
        model = parts[0].model
        with _merged(model, any(part.merge_lora for part in parts), keep=False):
            weights = [
                weight
                for _, rule, names, _ in parts
                if names  # After to_torchao there may be no floats left.
                for weight in integer_weights(model, rule, include=exactly(names))
            ]
            write_folder(model, weights, folder, packed=packed)
