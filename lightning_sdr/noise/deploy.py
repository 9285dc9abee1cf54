"""The last step: from exact weights to the rounded ones that training was for."""

import glob
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sdr._errors import RefusalError
from lightning_sdr.noise import lora, shards
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.grids import GRIDS, Levels
from lightning_sdr.noise.presenter import masks
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.rounding import Rounding
from lightning_sdr.noise.selection import Globs, Selection, unwrapped


def exactly(names: Sequence[str]) -> list[str]:
    return list(map(glob.escape, names))


def _engine(model: nn.Module, rule: NoiseRule, include: Globs, exclude: Globs) -> Engine:
    if not (isinstance(rule, NoiseRule) and rule.uses("deploy")):
        raise RefusalError(f"rule must be one that rounds, such as Rounding(bits=4), got {rule!r}.")
    engine = Engine(unwrapped(model), Selection(rule, include, exclude, frozen=True), seed=0)
    engine.refresh()
    return engine


def _round(engine: Engine) -> list[str]:
    try:
        engine.deploy()
    except BaseException:
        engine.restore()
        raise
    engine.commit()
    return [slot.name for slot in engine.active_slots()]


def round_weights(
    model: nn.Module, rule: NoiseRule, *, include: Globs = None, exclude: Globs = None
) -> list[str]:
    """Write the rounded values into the parameters, frozen ones too, and return their names.

    The exact values are gone afterwards.
    """
    return _round(_engine(model, rule, include, exclude))


def trained_rules(checkpoint: Mapping[str, Any]) -> list[tuple[Rounding, list[str]]]:
    """Return the rule of each `Rounding` callback in a checkpoint, and its `include`."""
    rules = []
    for key, saved in checkpoint.get("callbacks", {}).items():
        grid = saved.get("rule", {}).get("grid") if str(key).startswith("WeightNoise") else None
        if grid and saved.get("perturbed"):
            if grid["bits"] is None:
                raise RefusalError(
                    "The checkpoint was trained with Rounding(quantizer=...), and a checkpoint "
                    "holds no function; call round_weights(model, Rounding(quantizer=...))."
                )
            rules.append((Rounding(**grid), exactly(saved["perturbed"])))
    return rules


def round_as_trained(model: nn.Module, checkpoint: Mapping[str, Any]) -> list[str]:
    """Round in place what a loaded checkpoint's `Rounding` callbacks rounded; return the names."""
    rules = trained_rules(checkpoint)
    states = [saved for saved in checkpoint.get("callbacks", {}).values() if "rule" in saved]
    merges = any(s["rule"].get("grid") and s["rule"].get("merge_lora") for s in states)
    with lora.merged(model, keep=True) if merges else nullcontext():
        return [name for rule, globs in rules for name in round_weights(model, rule, include=globs)]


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
    model: nn.Module, rule: NoiseRule, *, include: Globs = None, exclude: Globs = None
) -> list[IntegerWeight]:
    """Return the levels of the selected weights, rounded or still exact. Nothing is changed."""
    engine = _engine(model, rule, include, exclude)
    if not isinstance(rule, Rounding) or (bits := rule.deploy_bits) is None:
        raise RefusalError("A quantizer of your own has no integers to store; use round_weights.")
    slots = engine.active_slots()
    pairs = [(shards.gathered(slot.parameter).detach(), slot.context) for slot in slots]
    records = []
    for slot, (weight, context), known in zip(slots, pairs, rule.recognise(pairs), strict=True):
        if masks(weight).any():
            raise RefusalError(
                f"{slot.name!r} has masked or non-finite entries, which no integer stands for; "
                "name it in exclude."
            )
        groups, axis = rule.grouped(weight, context), context.layout.input_axis
        integers, scales = known or GRIDS[rule.grid].levels(groups, bits)
        integers = integers.reshape(weight.shape).to(torch.int8)
        scales = scales.reshape(*weight.shape[:axis], -1, *weight.shape[axis + 1 :])
        records.append(
            IntegerWeight(slot.names, slot.parameter, integers, scales, bits, groups.shape[1], axis)
        )
    return records
