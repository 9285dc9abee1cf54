"""Where a weight's input and output channels lie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd

from lightning_sdr._names import is_a


class Layout(NamedTuple):
    """The default is that of `Linear` and the convolutions.

    Attributes:
        input_axis: The axis of the input channels.
        transposed: The output channels follow that axis, instead of preceding it.
        blocks: A transposed convolution's groups, which split that axis between them.
    """

    input_axis: int = 1
    transposed: bool = False
    blocks: int = 1

    def inputs(self, shape: Sequence[int]) -> int:
        """Count the input channels of one output channel."""
        return shape[self.input_axis] // self.blocks if shape else 1

    def channels(self, shape: Sequence[int]) -> tuple[int, int, int, int]:
        """Return a shape in which axes 0 and 2 tell the output channels apart."""
        before, after = shape[: self.input_axis], shape[self.input_axis + 1 :]
        outputs, rest = (after[0], after[1:]) if self.transposed else (1, after)
        return math.prod(before) * self.blocks, self.inputs(shape), outputs, math.prod(rest)

    def groups(self, shape: Sequence[int], size: int | None) -> tuple[int, int, int]:
        """Return a shape in which axis 1 runs through `size` input channels, or all of them."""
        size = size or self.inputs(shape)
        inner = math.prod(shape[self.input_axis + 1 :])
        return math.prod(shape[: self.input_axis + 1]) // size, size, inner

    def spread(self, by_channel: Tensor, shape: Sequence[int]) -> Tensor:
        """Give one value for each output channel a shape that broadcasts to `shape`."""
        sizes = [size if axis < self.input_axis else 1 for axis, size in enumerate(shape)]
        if self.transposed:
            sizes[self.input_axis + 1] = shape[self.input_axis + 1]
        if self.blocks > 1:
            by_channel = by_channel.reshape(self.blocks, -1)
            by_channel = by_channel.repeat_interleave(self.inputs(shape), 0)
            sizes[0] = shape[0]
        return by_channel.reshape(sizes if len(shape) > 1 else ())


def layout_of(module: nn.Module, path: str, shape: Sequence[int]) -> Layout:
    """Return the layout of a parameter of `module`, whose name in the model is `path`."""
    if len(shape) < 2:
        return Layout(0)
    if isinstance(module, _ConvTransposeNd) and shape[0] == module.in_channels:
        return Layout(0, True, module.groups)
    # Hugging Face's Conv1D is a linear layer that stores (input, output).
    if is_a(module, "Conv1D") and len(shape) == 2:
        return Layout(0, True)
    named = f"{type(module).__name__} {path}".lower()
    experts = "expert" in named or getattr(module, "num_experts", None) == shape[0]
    if len(shape) == 3 and experts and not isinstance(module, _ConvNd):
        # Llama 4's are (expert, input, output) too, but do not say so.
        flipped = getattr(module, "is_transposed", False) or is_a(module, "Llama4TextExperts")
        return Layout(1, True) if flipped else Layout(2)
    return Layout()
