"""What the weight-noise callbacks of Lightning and of Hugging Face share."""

from dataclasses import dataclass

from typing_extensions import override

from lightning_sdr.callbacks.shipping import Shipping, Trained
from lightning_sdr.noise.access import NoiseAccess
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.step import Options, Step


@dataclass(eq=False, repr=False)
class NoiseCallback(Options, NoiseAccess, Shipping):
    """A rule with its options, and the step that they make.

    Args:
        rule: What a draw is, such as `RelativeNoise(0.1)` or `Rounding(bits=4)`.
    """

    rule: NoiseRule

    def __post_init__(self) -> None:
        self._step = Step(self.rule, self)

    def _named(self, prefix: str) -> str:
        return prefix if self.name is None else f"{prefix}/{self.name}"

    @override
    def _trained(self) -> Trained:
        return _trained_by(self._step)

    @override
    def _trained_alongside(self) -> list[Trained]:
        others = [step for step in self._step.others if step.model is self._step.model]
        return [_trained_by(step) for step in others if step.rounds_evaluation]


def _trained_by(step: Step) -> Trained:
    step.engine.refresh()
    names = [slot.name for slot in step.engine.active_slots()]
    return Trained(step.engine.model, step.rule, names, step.selection.merge_lora)
