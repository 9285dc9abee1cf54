"""What the weight-noise callbacks of Lightning and of Hugging Face share."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lightning_sdr._checks import check_integer, check_not_reassigned
from lightning_sdr.formats.floats import exactly, round_weights
from lightning_sdr.formats.integers import integer_weights
from lightning_sdr.formats.merging import merged
from lightning_sdr.formats.onnx import OnnxReport, write_file
from lightning_sdr.formats.pretrained import write_folder
from lightning_sdr.formats.torchao import to_torchao
from lightning_sdr.noise import sigmas
from lightning_sdr.noise.batch_norm import statistics
from lightning_sdr.noise.cadence import Cadence
from lightning_sdr.noise.model.selection import Globs, Selection
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.step import Step


def _trained_by(step: Step) -> list[str]:
    """Return an `include` that names the parameters which the rule perturbs."""
    step.engine.refresh()
    return exactly([slot.name for slot in step.engine.active_slots()])


@dataclass(eq=False, repr=False)
class NoiseCallback:
    """A rule with its options, the step that they make, and the ways to ship what it trained.

    Args:
        rule: What a draw is, such as `RelativeNoise(0.1)` or `Rounding(bits=4)`.
        include: Globs of the parameter names to select, such as "encoder.*"; all by default. A glob
            that matches nothing is an error.
        exclude: Globs of the parameter names to leave alone.
        frozen: Also perturb the selected parameters that need no gradient. Otherwise they get noise
            once they are unfrozen.
        merge_lora: Train a LoRA model at the draw of each merged weight, W + ΔW.
        start_step: Optimiser steps to take before the first draw.
        updates_per_epoch: How often the rule reacts to gradients; by default the rule decides.
            With n, the i-th update falls on the first step at which i/n of the batches are done.
            With a loader of unknown length, SDR's default is every 250 steps.
        every_n_steps: The other cadence, in optimiser steps; 1 is every batch.
        settle_batches: With lasting noise and BatchNorm, the run's last batches that have no
            noise; at most a quarter of the run. With 0 the statistics are not measured either.
        evaluate_rounded: Evaluate, save and end at the weights that will ship, if the rule
            defines them, as `Rounding` does. False keeps the exact ones everywhere.
        seed: Seeds the rule's state and draws; by default the run's seed. A resumed run keeps its
            checkpoint's.
        name: Tells two callbacks apart in logs, checkpoints and seeds; a second one needs it.
    """

    rule: NoiseRule
    _: KW_ONLY
    include: Globs = None
    exclude: Globs = None
    frozen: bool = False
    merge_lora: bool = False
    start_step: int = 0
    updates_per_epoch: int | None = None
    every_n_steps: int | None = None
    settle_batches: int = 30
    evaluate_rounded: bool = True
    seed: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        self._step = Step(
            Selection(self.rule, self.include, self.exclude, self.frozen, self.merge_lora),
            Cadence(
                self.updates_per_epoch,
                self.every_n_steps,
                self.start_step,
                by_default=self.rule.updates_per_epoch,
            ),
            settle_batches=check_integer("settle_batches", self.settle_batches, 0),
            evaluate_rounded=self.evaluate_rounded,
            seed=self.seed,
            name=self.name,
        )

    @override
    def __setattr__(self, name: str, value: object) -> None:
        check_not_reassigned(self, name, NoiseCallback.__dataclass_fields__)
        super().__setattr__(name, value)

    @property
    def sigma(self) -> dict[str, Tensor]:
        """A float32 copy of the σ that a draw would use now, for each parameter by name."""
        return self._step.sigma()

    def summary(self) -> dict[str, float]:
        """Return the rule's figures; with a σ, `sigma_mean` and `noise_to_weight` among them."""
        return sigmas.summary(self._step.engine)

    def sampled(self) -> AbstractContextManager[None]:
        """Hold one draw in the parameters. It does not disturb the training draws."""
        return self._step.holding(self._step.next_sample())

    def exact(self) -> AbstractContextManager[None]:
        """Hold the exact weights μ for this block: inside a step, or after a fit that rounded."""
        return self._step.exact()

    def _named(self, prefix: str) -> str:
        return prefix if self.name is None else f"{prefix}/{self.name}"

    @contextmanager
    def _from_exact_weights(self) -> Iterator[None]:
        """Round for good inside this block. After an error the model is as it was."""
        measured, exact = self._step.rounded_statistics(), self._step.exact_weights
        rounded = self._step.unship()
        try:
            yield
        except BaseException:
            if rounded:
                self._step.ship(rounded)
            raise
        statistics.write(measured)
        self._step.exact_weights = exact

    def round_weights(self) -> list[str]:
        """Write `Rounding`'s values into the weights that it trained, and return their names.

        With `merge_lora`, each adapter first moves into its base, and adds nothing afterwards.
        """
        model, include = self._step.engine.model, _trained_by(self._step)
        with self._from_exact_weights(), merged(model, self.merge_lora, keep=True):
            return round_weights(model, self.rule, include=include)

    def to_torchao(self) -> nn.Module:
        """Round those weights in place as torchao's integer tensors, and return the model."""
        model, include = self._step.engine.model, _trained_by(self._step)
        with self._from_exact_weights(), merged(model, self.merge_lora, keep=True) as layers:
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
        with self._as_trained() as rules:
            weights = [
                weight
                for rule, include in rules
                for weight in integer_weights(model, rule, include=include)
            ]
            write_folder(model, weights, folder, packed=packed)

    def to_onnx(
        self,
        path: str | os.PathLike[str],
        args: Any,
        *,
        int8_activations: bool = False,
        **export: Any,
    ) -> OnnxReport:
        """Write the model's `forward` as it was evaluated, and leave the model as it was.

        See the function `to_onnx`. The file holds the integers of every callback that rounded it.
        """
        with self._as_trained() as rules:
            selections = [(rule, include, None) for rule, include in rules]
            model = self._step.engine.model
            return write_file(model, selections, path, args, int8_activations, export)

    @contextmanager
    def _as_trained(self) -> Iterator[list[tuple[NoiseRule, list[str]]]]:
        """Hold the weights that are to be rounded, and yield each rule with its `include`."""
        model = self._step.engine.model
        others = (s for s in self._step.others if s.model is model and s.rounds_evaluation)
        trained = {step: _trained_by(step) for step in (self._step, *others)}
        with (
            statistics.swapped_in(self._step.rounded_statistics()),
            self.exact(),
            merged(model, any(step.selection.merge_lora for step in trained), keep=False),
        ):
            # After to_torchao there may be no floats left.
            yield [(step.rule, include) for step, include in trained.items() if include]
