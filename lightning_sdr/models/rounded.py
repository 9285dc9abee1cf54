"""Carries a run's rounding through its checkpoints, so that what was validated is what loads."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback
from lightning_sdr.noise.deploy import round_as_trained, trained_rules
from lightning_sdr.noise.rules.rounding import Rounding


def rounding_callbacks(callbacks: Iterable[Callback]) -> list[WeightNoiseCallback]:
    noises = [callback for callback in callbacks if isinstance(callback, WeightNoiseCallback)]
    return [callback for callback in noises if isinstance(callback.rule, Rounding)]


def record_rounding(checkpoint: dict[str, Any], callbacks: Iterable[Callback]) -> None:
    """Add the rounding callbacks' states to a save of weights alone, which has no callback's."""
    if "callbacks" not in checkpoint:
        rounding = rounding_callbacks(callbacks)
        checkpoint["callbacks"] = {one.state_key: one.state_dict() for one in rounding}


@torch.inference_mode(False)
@torch.no_grad()
def round_as_validated(model: nn.Module, checkpoint: Mapping[str, Any]) -> list[str]:
    """Round a model that holds the checkpoint's weights, in the dtype that those were saved in."""
    saved = checkpoint["state_dict"] if trained_rules(checkpoint) else {}
    converted = [
        (parameter, parameter.data, saved[name])
        for name, parameter in model.named_parameters()
        if name in saved and saved[name].dtype != parameter.dtype
    ]
    for parameter, _, original in converted:
        parameter.data = original.to(parameter.device, copy=True)
    try:
        return round_as_trained(model, checkpoint)
    finally:
        for parameter, own, _ in converted:
            parameter.data = own.copy_(parameter.data)
