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


def uneven_weights(model: nn.Module, group_size: int | None) -> list[str]:
    """Name those whose inputs `group_size` does not divide. They stay exact throughout."""
    widths = {} if group_size is None else input_widths(model)
    uneven = [name for name, width in widths.items() if width % (group_size or 1)]
    if widths and len(uneven) == len(widths):
        raise RefusalError(
            f"group_size {group_size} divides none of the model's input widths, "
            f"{sorted(set(widths.values()))}; choose one that does, or leave it out."
        )
    return uneven


@dataclass(frozen=True)
class Inspection:
    """`dropout` is None for a model that makes its layers only when training starts."""

    dropout: dict[str, float] | None
    # The size and a checksum of each matrix that is not one constant.
    matrices: dict[str, tuple[int, int]]
    uneven: list[str]
    has_frozen: bool


def inspect_model(model: LightningModule, group_size: int | None) -> Inspection:
    matrices = {}
    for name, weight in model.named_parameters():
        if not is_lazy(weight) and not weight.is_meta and weight.ndim > 1 and weight.numel():
            flat = weight.detach().flatten()
            sample = flat[:: len(flat) // _SAMPLE + 1].to("cpu", torch.float32)
            if sample.min() < sample.max():
                matrices[name] = len(flat), zlib.crc32(sample.numpy().tobytes())
    rates = {
        name: rate
        for name, module in model.named_modules()
        if (attribute := rate_attribute(module)) and (rate := getattr(module, attribute))
    }
    return Inspection(
        dropout=None if is_overridden("configure_model", model) else rates,
        matrices=matrices,
        uneven=uneven_weights(model, group_size) if matrices else [],
        has_frozen=not all(model.get_parameter(name).requires_grad for name in matrices),
    )


def is_pretrained(first: Inspection, second: Inspection) -> bool:
    """Say whether most weights were the same under two seeds, and so were loaded."""
    same = [one[0] for name, one in first.matrices.items() if second.matrices.get(name) == one]
    return 2 * sum(same) > sum(size for size, _ in first.matrices.values())
