"""The last step: from exact weights to the rounded ones that training was for."""

import glob
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_sdr._versions import require
from lightning_sdr.sdr import rule_calls, shipped
from lightning_sdr.sdr.engine import Engine
from lightning_sdr.sdr.leaks import DerivedWeights
from lightning_sdr.sdr.rules.base import NoiseRule
from lightning_sdr.sdr.rules.rounding import Rounding
from lightning_sdr.sdr.selection import Globs, Selection
from lightning_sdr.sdr.weight_noise import unwrapped

# What torchao's integer tensors can compute.
_TORCHAO_LAYERS = (nn.Linear, nn.Conv2d, nn.Embedding)


def exactly(names: Sequence[str]) -> list[str]:
    return list(map(glob.escape, names))


def _engine(model: nn.Module, rule: NoiseRule, include: Globs, exclude: Globs) -> Engine:
    if not (isinstance(rule, NoiseRule) and rule.uses("deploy")):
        raise ValueError(f"rule must be one that rounds, such as Rounding(bits=4), got {rule!r}.")
    engine = Engine(unwrapped(model), Selection(rule, include, exclude, frozen=True), seed=0)
    engine.refresh()
    return engine


def _round(engine: Engine) -> list[str]:
    parts = shipped.still_exact(engine.parts())
    with rule_calls.untracked():
        for bank, positions in parts:
            bank.keep(positions)
        try:
            for bank, positions in parts:
                rule_calls.deploy(bank, positions)
        except BaseException:
            engine.restore()
            raise
    shipped.note(parts)
    DerivedWeights(engine.model).refresh()
    return engine.perturbed_names()


def round_weights(
    model: nn.Module, rule: NoiseRule, *, include: Globs = None, exclude: Globs = None
) -> list[str]:
    """Write the rounded values into the parameters, frozen ones too, and return their names.

    The exact values are gone afterwards.
    """
    return _round(_engine(model, rule, include, exclude))


def round_as_trained(model: nn.Module, checkpoint: Mapping[str, Any]) -> list[str]:
    """Round in place what a loaded checkpoint's `Rounding` callbacks rounded; return the names."""
    names = []
    for key, saved in checkpoint.get("callbacks", {}).items():
        grid = saved.get("rule", {}).get("grid") if str(key).startswith("WeightNoise") else None
        if grid and saved.get("perturbed"):
            if grid["bits"] is None:
                raise ValueError(
                    "The checkpoint was trained with Rounding(quantizer=...), and a checkpoint "
                    "holds no function; call round_weights(model, Rounding(quantizer=...))."
                )
            names += round_weights(model, Rounding(**grid), include=exactly(saved["perturbed"]))
    return names


def to_torchao(
    model: nn.Module, rule: NoiseRule, *, include: Globs = None, exclude: Globs = None
) -> nn.Module:
    """Quantise `model` in place with torchao's `quantize_`, on the rule's grid, and return it.

    Linear, Conv2d and Embedding weights become torchao's integer tensors. Any other selected
    parameter gets the rounded values, and stays a float.
    """
    require("torch", "2.6", "to_torchao")
    try:
        from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_
    except ImportError as error:
        raise ImportError("to_torchao needs torchao; install it, or use round_weights.") from error
    engine = _engine(model, rule, include, exclude)
    if not isinstance(rule, Rounding) or rule.deploy_bits is None:
        raise ValueError("torchao has no config for a quantizer of your own; use round_weights.")
    selected = {id(parameter) for bank in engine.banks for parameter in bank.parameters}
    if any(shipped.is_rounded(p, rule) for bank in engine.banks for p in bank.parameters):
        raise ValueError("The model is already rounded; load its exact weights before to_torchao.")
    config = IntxWeightOnlyConfig(
        weight_dtype=getattr(torch, f"int{rule.deploy_bits}"),
        granularity=PerAxis(0) if rule.group_size is None else PerGroup(rule.group_size),
    )

    def is_supported(module: nn.Module, _: str) -> bool:
        # Attention reads its output layer's weight itself, and never calls that layer.
        called = not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        ours = id(module._parameters.get("weight")) in selected
        return isinstance(module, _TORCHAO_LAYERS) and called and ours

    quantize_(engine.model, config, filter_fn=is_supported)
    # Last, as a tied weight must reach torchao exact.
    _round(engine)
    return model
