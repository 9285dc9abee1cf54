"""What an arm needs to know of a model's layers."""

import zlib
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parameter import is_lazy

from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.model.selection import input_widths

_SAMPLE = 1024


def rate_attribute(module: nn.Module) -> str | None:
    """Name the attribute that holds the module's dropout rate, if it has one."""
    if isinstance(module, _DropoutNd):
        return "p"
    return "dropout" if isinstance(module, nn.MultiheadAttention | nn.RNNBase) else None


def uneven_weights(widths: dict[str, int], group_size: int | None) -> list[str]:
    """Name those whose input width `group_size` does not divide. They stay exact throughout."""
    uneven = [name for name, width in widths.items() if width % (group_size or 1)]
    if widths and len(uneven) == len(widths):
        raise RefusalError(
            f"group_size {group_size} divides none of the model's input widths, "
            f"{sorted(set(widths.values()))}; choose one that does, or leave it out."
        )
    return uneven


@dataclass(frozen=True)
class Inspection:
    may_have_dropout: bool
    # The size and a checksum of each matrix that is not one constant.
    matrices: dict[str, tuple[int, int]]
    input_widths: dict[str, int]
    has_frozen: bool


def inspect_model(model: LightningModule) -> Inspection:
    matrices = {}
    for name, weight in model.named_parameters():
        if not is_lazy(weight) and not weight.is_meta and weight.ndim > 1 and weight.numel():
            flat = weight.detach().flatten()
            sample = flat[:: len(flat) // _SAMPLE + 1].to("cpu", torch.float32)
            if sample.min() < sample.max():
                matrices[name] = len(flat), zlib.crc32(sample.numpy().tobytes())
    rates = [getattr(one, name) for one in model.modules() if (name := rate_attribute(one) or "")]
    return Inspection(
        # Such a model makes its layers only when training starts.
        may_have_dropout=any(rates) or is_overridden("configure_model", model),
        matrices=matrices,
        input_widths=input_widths(model) if matrices else {},
        has_frozen=not all(model.get_parameter(name).requires_grad for name in matrices),
    )
