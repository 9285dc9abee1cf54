"""The one record of integers and scales, from which every format is written."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_sdr._errors import RefusalError
from lightning_sdr.formats.floats import rounding_engine
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import find_masks
from lightning_sdr.noise.model.selection import Globs
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.grids import Levels
from lightning_sdr.noise.rules.rounding import Rounding


@dataclass(frozen=True)
class IntegerWeight:
    """One rounded parameter, as every format stores it.

    Attributes:
        names: The parameter's names; a tied one has several.
        integers: int8, in the parameter's shape.
        scales: In that shape, but with `input_axis` divided by `group_size`. The signed grid's
            are float32 that float16 holds exactly, and may be negative or 0.
    """

    names: list[str]
    parameter: nn.Parameter
    integers: Tensor
    scales: Tensor
    bits: int
    group_size: int
    input_axis: int

    def values(self) -> Tensor:
        """Return the rounded weights, exactly as evaluation holds them."""
        scales = self.scales.repeat_interleave(self.group_size, self.input_axis)
        return Levels(self.integers.to(scales.dtype), scales).values().to(self.parameter.dtype)


@torch.no_grad()
def integer_weights(
    model: nn.Module,
    rule: NoiseRule,
    *,
    include: Globs = None,
    exclude: Globs = None,
    strict: bool = True,
) -> list[IntegerWeight]:
    """Return the levels of the selected weights, rounded or still exact. Nothing is changed.

    A weight that has no levels is refused if `strict`, and otherwise left out.
    """
    engine = rounding_engine(model, rule, include, exclude)
    if not isinstance(rule, Rounding) or (bits := rule.deploy_bits) is None:
        if not strict:
            return []
        raise RefusalError("A quantizer of your own has no integers to store; use round_weights.")
    slots = engine.active_slots()
    pairs = [(shards.gathered(slot.parameter).detach(), slot.context) for slot in slots]
    records = []
    rounded = rule.already_deployed(pairs)
    for slot, (weight, context) in zip(slots, pairs, strict=True):
        if find_masks(weight) is not None:
            if not strict:
                continue
            raise RefusalError(
                f"{slot.name!r} has masked or non-finite entries, which no integer stands for; "
                "name it in exclude."
            )
        size, axis = rule.grouped(weight, context).shape[1], context.layout.input_axis
        integers, scales = rule.levels(weight, context, rounded=slot.name in rounded)
        integers = integers.reshape(weight.shape).to(torch.int8)
        scales = scales.reshape(*weight.shape[:axis], -1, *weight.shape[axis + 1 :])
        records.append(
            IntegerWeight(slot.names, slot.parameter, integers, scales, bits, size, axis)
        )
    return records
