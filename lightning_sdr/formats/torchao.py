"""A model whose weights are torchao's integer tensors."""

import torch
from torch import nn

from lightning_sdr._versions import require
from lightning_sdr.noise.deploy import integer_weights, round_weights
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.selection import Globs

# What torchao's integer tensors can compute.
_TORCHAO_LAYERS = (nn.Linear, nn.Conv2d, nn.Embedding)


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
    weights = integer_weights(model, rule, include=include, exclude=exclude)
    selected = {id(weight.parameter) for weight in weights}
    size = getattr(rule, "group_size", None)
    config = IntxWeightOnlyConfig(
        weight_dtype=getattr(torch, f"int{weights[0].bits}"),
        granularity=PerAxis(0) if size is None else PerGroup(size),
    )

    def is_supported(module: nn.Module, _: str) -> bool:
        # Attention reads its output layer's weight itself, and never calls that layer.
        called = not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        ours = id(module._parameters.get("weight")) in selected
        return isinstance(module, _TORCHAO_LAYERS) and called and ours

    quantize_(model, config, filter_fn=is_supported)
    # Last, as a tied weight must reach torchao exact.
    round_weights(model, rule, include=include, exclude=exclude)
    return model
