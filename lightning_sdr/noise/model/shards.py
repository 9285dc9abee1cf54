"""Several processes. FSDP2 shards a parameter as a DTensor; a plain tensor passes through."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


def rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def warn_once(message: str) -> None:
    """Only the first process says it."""
    if not rank():
        warnings.warn(message, stacklevel=3)


def local(tensor: Tensor) -> Tensor:
    """Return this process's part, sharing its memory."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def shard_of(full: Tensor, like: Tensor) -> Tensor:
    """Cut this process's part from a tensor that every process holds whole."""
    if not isinstance(like, DTensor):
        return full
    sizes, starts = compute_local_shape_and_global_offset(
        full.shape, like.device_mesh, like.placements
    )
    part = full[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))]
    return part.detach().to(local(like).device, memory_format=torch.contiguous_format, copy=True)


def sharded_like(part: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, DTensor):
        return part
    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def first_local_row(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 0
    _, offset = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return offset[0]


def shard_groups(tensor: Tensor) -> tuple[ProcessGroup, ...]:
    """Return the process groups over which `tensor` is split."""
    if not isinstance(tensor, DTensor):
        return ()
    split = [axis for axis, placement in enumerate(tensor.placements) if placement.is_shard()]
    return tuple(tensor.device_mesh.get_group(axis) for axis in split)


def sum_over(groups: tuple[ProcessGroup, ...], value: Tensor) -> Tensor:
    for group in groups:
        # NCCL cannot reduce a flag or an offloaded shard, which lie on the CPU.
        served = [device.type for device in group._device_types]
        summed = value if value.device.type in served else value.to(served[0])
        torch.distributed.all_reduce(summed, group=group)
        value = summed.to(value.device)
    return value


def sum_each(tensors: list[tuple[tuple[ProcessGroup, ...], Tensor]]) -> None:
    """Sum small tensors of one shape in place over their groups, in one message for each."""
    for groups in dict.fromkeys(groups for groups, _ in tensors if groups):
        alike = [tensor for own, tensor in tensors if own == groups]
        torch._foreach_copy_(alike, sum_over(groups, torch.stack(alike)).unbind())


@contextmanager
def summed_afresh(scalars: list[tuple[tuple[ProcessGroup, ...], Tensor]]) -> Iterator[None]:
    """Sum what the block writes to each scalar over its groups. If that is 0, keep the old one."""
    own = [scalar for _, scalar in scalars]
    before = torch.stack(own)
    torch._foreach_zero_(own)
    yield
    sum_each(scalars)
    after = torch.stack(own)
    torch._foreach_copy_(own, torch.where(after == 0, before, after).unbind())


def any_process(groups: tuple[ProcessGroup, ...], flag: bool) -> bool:
    return bool(sum_over(groups, torch.tensor(int(flag), device="cpu"))) if groups else flag


def split_axes(tensor: Tensor) -> set[int]:
    """Return the axes along which processes hold different parts."""
    if not isinstance(tensor, DTensor):
        return set()
    return {getattr(place, "dim", 0) for place in tensor.placements if not place.is_replicate()}


def whole_copy(tensor: Tensor) -> Tensor:
    """Return all of a tensor as a checkpoint stores it: contiguous, and on the CPU."""
    return gathered(tensor.detach()).to("cpu", copy=True, memory_format=torch.contiguous_format)
