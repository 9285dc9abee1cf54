"""The weights that a group size does not fit. They stay exact, in training and in scoring."""

from torch import nn

from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.selection import input_widths


def uneven_weights(model: nn.Module, group_size: int | None) -> list[str]:
    """Name those whose input channels `group_size` does not divide, as a first convolution's."""
    if group_size is None:
        return []
    shapes = input_widths(model)
    uneven = [name for name, width in shapes.items() if width % group_size]
    if shapes and len(uneven) == len(shapes):
        widths = sorted(set(shapes.values()))
        raise RefusalError(
            f"group_size {group_size} divides none of the model's input widths, {widths}; choose "
            "one that does, or leave it out."
        )
    return uneven
