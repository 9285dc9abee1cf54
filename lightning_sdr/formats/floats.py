"""Writes the rounded values that training was for into a model's own parameters."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sdr._errors import RefusalError
from lightning_sdr.formats.merging import merged
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.exact import load_exact, ship
from lightning_sdr.noise.model.memory import untracked
from lightning_sdr.noise.model.selection import Globs, Selection, unwrapped
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.rules.rounding import Rounding


def exactly(names: Sequence[str]) -> list[str]:
    return list(map(glob.escape, names))


def rounding_engine(model: nn.Module, rule: NoiseRule, include: Globs, exclude: Globs) -> Engine:
    if not (isinstance(rule, NoiseRule) and rule.uses("deploy")):
        raise RefusalError(f"rule must be one that rounds, such as Rounding(bits=4), got {rule!r}.")
    engine = Engine(unwrapped(model), Selection(rule, include, exclude, frozen=True), seed=0)
    engine.refresh()
    return engine


def round_weights(
    model: nn.Module, rule: NoiseRule, *, include: Globs = None, exclude: Globs = None
) -> list[str]:
    """Write the rounded values into the parameters, frozen ones too, and return their names.

    The exact values are gone afterwards.
    """
    engine = rounding_engine(model, rule, include, exclude)
    ship(engine)
    return [slot.name for slot in engine.active_slots()]


def in_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _noise_states(checkpoint: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    states = checkpoint.get("callbacks", {}).items()
    return [saved for key, saved in states if str(key).startswith("WeightNoise")]


def rounding_states(checkpoint: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    ours = _noise_states(checkpoint)
    return [saved for saved in ours if saved.get("rule", {}).get("grid") and saved.get("perturbed")]


def exact_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the exact values of the weights that a checkpoint's `state_dict` holds rounded."""
    ours = _noise_states(checkpoint)
    return {name: value for saved in ours for name, value in saved.get("exact", {}).items()}


def awaits_rounding(checkpoint: Mapping[str, Any]) -> bool:
    """Before version 3 of a rule's state, a `state_dict` held the exact weights."""
    return any(saved["version"] < 3 for saved in rounding_states(checkpoint))


def trained_rules(checkpoint: Mapping[str, Any]) -> list[tuple[Rounding, list[str]]]:
    """Return each `Rounding` of a checkpoint that has a built-in grid, and its `include`."""
    rules = []
    for saved in rounding_states(checkpoint):
        if saved["rule"]["grid"]["bits"] is not None:
            rules.append((Rounding(**saved["rule"]["grid"]), exactly(saved["perturbed"])))
        elif not saved.get("exact"):
            raise RefusalError(
                "The checkpoint was trained with Rounding(quantizer=...), and a checkpoint holds "
                "no function; call round_weights(model, Rounding(quantizer=...))."
            )
    return rules


@contextmanager
def _in_saved_dtypes(model: nn.Module, saved: Mapping[str, Tensor]) -> Iterator[None]:
    """The levels depend on the dtype, and loading may have changed that."""
    converted = [
        (parameter, parameter.data, saved[name])
        for name, parameter in model.named_parameters()
        if name in saved
        and saved[name].dtype != parameter.dtype
        and torch.equal(saved[name].to(parameter), parameter)
    ]
    for parameter, _, original in converted:
        parameter.data = original.to(parameter.device, copy=True)
    try:
        yield
    finally:
        for parameter, own, _ in converted:
            parameter.data = own.copy_(parameter.data)


@untracked()
def round_as_trained(model: nn.Module, checkpoint: Mapping[str, Any]) -> list[str]:
    """Round in place what a loaded checkpoint's `Rounding` callbacks rounded; return the names.

    Weights that the checkpoint holds rounded stay so, and LoRA adapters are merged into them.
    """
    if not (rules := trained_rules(checkpoint)):
        return []
    merges = any(saved["rule"].get("merge_lora") for saved in rounding_states(checkpoint))
    if merges:  # A rounded sum, less ΔW and plus ΔW again, would lie just off the grid.
        load_exact(model, exact_weights(checkpoint))
    with (
        _in_saved_dtypes(model, checkpoint.get("state_dict", {})),
        merged(model, merges, keep=True),
    ):
        return [name for rule, globs in rules for name in round_weights(model, rule, include=globs)]
