"""How a tensor lies in memory, in the few numbers that the kernels can follow."""

import math
from typing import NamedTuple

from torch import Tensor

from lightning_sdr.noise.kernels.variants import Variant
from lightning_sdr.noise.model.layout import Layout
from lightning_sdr.noise.weight import Weight

# Places within one tensor are 32-bit integers, and a program may look a little past the end.
MOST_WEIGHTS = 2**31 - 2**16


class Geometry(NamedTuple):
    """The default is a contiguous tensor whose weights stand alone.

    Attributes:
        fast: With `slow`, says that the tensor is (any, fast, slow), and lies in memory as
            (any, slow, fast). That covers channels-last and transposed tensors.
        size: With `stride`, says that its memory is (any, size, stride), where the middle axis
            runs through one group.
    """

    fast: int = 1
    slow: int = 1
    size: int = 1
    stride: int = 1


def _swap(tensor: Tensor) -> tuple[int, int] | None:
    axes = [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1]
    stored = sorted(axes, key=lambda axis: -axis[1])
    sizes = [size for size, _ in stored]
    if any(stride != math.prod(sizes[at + 1 :]) for at, (_, stride) in enumerate(stored)):
        return None
    if stored == axes:
        return 1, 1
    first = next(at for at, axis in enumerate(axes) if axis != stored[at])
    second = axes.index(stored[first])
    if stored[first:] != axes[second:] + axes[first:second]:
        return None
    slow = math.prod(size for size, _ in axes[second:])
    return math.prod(sizes[first:]) // slow, slow


def _channel(tensor: Tensor, layout: Layout) -> tuple[int, int] | None:
    """A channel must be evenly spaced in memory, which a transposed convolution's seldom is."""
    outputs = layout.input_axis + 1 if layout.transposed else None
    within = [a for a in range(layout.input_axis, tensor.dim()) if a != outputs]
    axes = sorted((tensor.stride(a), tensor.size(a)) for a in within if tensor.size(a) > 1)
    if not axes:
        return 1, 1
    size, stride = math.prod(size for _, size in axes), axes[0][0]
    return (size, stride) if layout.blocks == 1 and math.prod(axes[-1]) == size * stride else None


def geometry_of(tensor: Tensor, weight: Weight, variant: Variant) -> Geometry | None:
    """Describe a weight's parameter or shard, or return None if it is left to the plain form."""
    layout, group_size = weight.context.layout, getattr(weight.rule, "group_size", None)
    if not tensor.numel():
        return Geometry()
    if tensor.numel() > MOST_WEIGHTS or (swap := _swap(tensor)) is None:
        return None
    if variant.rounds:
        size = group_size or layout.inputs(tensor.shape)
        return Geometry(*swap, size, tensor.stride(layout.input_axis) if size > 1 else 1)
    group = _channel(tensor, layout) if variant.by_group else (1, 1)
    return None if group is None else Geometry(*swap, *group)
