"""The weights that a group size does not fit. They stay exact, in training and in scoring."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_sdr import Rounding
from lightning_sdr.recipes import ConfigError
from lightning_sdr.sdr.engine import Engine
from lightning_sdr.sdr.selection import Selection


def uneven_weights(model: nn.Module, group_size: int | None) -> list[str]:
    """Name those whose input channels `group_size` does not divide, as a first convolution's."""
    if group_size is None:
        return []
    slots = Engine(model, Selection(Rounding(8), None, None, frozen=True), seed=0).refresh()
    shapes = {
        slot.name: slot.context.by_channel(torch.empty(slot.parameter.shape, device="meta")).shape
        for slot in slots
        if not is_lazy(slot.parameter) and slot.parameter.ndim > 1
    }
    uneven = [name for name, shape in shapes.items() if shape[2] % group_size]
    if shapes and len(uneven) == len(shapes):
        widths = sorted({shape[2] for shape in shapes.values()})
        raise ConfigError(
            f"group_size {group_size} divides none of the model's input widths, {widths}; choose "
            "one that does, or leave it out."
        )
    return uneven
