"""What the weight-noise callbacks of Lightning and of Hugging Face share."""

import os
from dataclasses import dataclass

from torch import nn

from lightning_sdr.formats.floats import exactly, round_weights
from lightning_sdr.formats.integers import integer_weights
from lightning_sdr.formats.merging import merged
from lightning_sdr.formats.pretrained import write_folder
from lightning_sdr.formats.torchao import to_torchao
from lightning_sdr.noise.access import NoiseAccess
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.step import Options, Step


def _trained_by(step: Step) -> list[str]:
    """Return an `include` that names the parameters which the rule perturbs."""
    step.engine.refresh()
    return exactly([slot.name for slot in step.engine.active_slots()])


@dataclass(eq=False, repr=False)
class NoiseCallback(Options, NoiseAccess):
    """A rule with its options, the step that they make, and the ways to ship what it trained.

    Args:
        rule: What a draw is, such as `RelativeNoise(0.1)` or `Rounding(bits=4)`.
    """

    rule: NoiseRule

    def __post_init__(self) -> None:
        self._step = Step(self.rule, self)

    def _named(self, prefix: str) -> str:
        return prefix if self.name is None else f"{prefix}/{self.name}"

    def round_weights(self) -> list[str]:
        """Write `Rounding`'s values into the weights that it trained, and return their names.

        With `merge_lora`, each adapter first moves into its base, and adds nothing afterwards.
        """
        model, include = self._step.engine.model, _trained_by(self._step)
        with merged(model, self.merge_lora, keep=True):
            return round_weights(model, self.rule, include=include)

    def to_torchao(self) -> nn.Module:
        """Round those weights in place as torchao's integer tensors, and return the model."""
        model, include = self._step.engine.model, _trained_by(self._step)
        with merged(model, self.merge_lora, keep=True) as layers:
            to_torchao(model, self.rule, include=include)
        for layer in layers:  # Or peft's merge would try to write to the integers.
            if not any(layer.lora_bias.values()):
                layer.merged_adapters += layer.active_adapters
        return model

    def save_pretrained(self, folder: str | os.PathLike[str], *, packed: bool = True) -> None:
        """Write the Hugging Face model as it was evaluated, and leave it as it was.

        See the function `save_pretrained`. If several callbacks rounded the model, the folder holds
        the values of all, and packs those of the one that rounded the most weights.
        """
        model = self._step.engine.model
        others = (s for s in self._step.others if s.model is model and s.rounds_evaluation)
        trained = {step: _trained_by(step) for step in (self._step, *others)}
        with merged(model, any(step.selection.merge_lora for step in trained), keep=False):
            weights = [
                weight
                for step, include in trained.items()
                if include  # After to_torchao there may be no floats left.
                for weight in integer_weights(model, step.rule, include=include)
            ]
            write_folder(model, weights, folder, packed=packed)
