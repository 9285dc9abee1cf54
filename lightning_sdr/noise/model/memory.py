"""What a tensor's memory holds, and which tensors share theirs, as after `b.data = a.data`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain

import torch
from torch import Tensor, nn


@contextmanager
def untracked() -> Iterator[None]:
    """No gradients or autocast; and buffers first made during validation must serve training."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        yield


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are what its memory holds, unlike a wrapper subclass's."""
    dispatch = type(tensor).__torch_dispatch__
    return tensor.layout == torch.strided and dispatch is Tensor.__torch_dispatch__


def plain_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@cache
def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def norm(values: Tensor, axes: list[int] | None = None) -> Tensor:
    """Return the Euclidean norm, summed in float32 or wider."""
    result: Tensor = torch.linalg.vector_norm(values, dim=axes, dtype=wide(values.dtype))
    return result


@cache
def mask_size(dtype: torch.dtype) -> float:
    """An entry this large, such as -inf, is a mask and no weight."""
    return min(1e9, torch.finfo(dtype).max / 2)


def find_masks(tensor: Tensor) -> Tensor | None:
    """Return where the masks are, or None if there are none. This waits for the device."""
    limit = mask_size(tensor.dtype)
    if norm(tensor).item() < limit / 2:  # One quick pass rules them out in nearly every tensor.
        return None
    masks = (tensor.abs() < limit).logical_not_()
    return masks if masks.any() else None


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return range(first, first + last + 1)


def is_dense(tensor: Tensor) -> bool:
    return len(_span(tensor)) == tensor.numel()


def _covers(outer: Tensor, inner: Tensor) -> bool:
    ours, theirs = _span(outer), _span(inner)
    within = ours.start <= theirs.start and theirs.stop <= ours.stop
    same_view = ours == theirs and (outer.shape, outer.stride()) == (inner.shape, inner.stride())
    return same_view or (within and is_dense(outer))


class Aliases:
    """Sorts out which of a model's tensors lie in the memory of the `perturbed` ones.

    Attributes:
        hosts: By id, each tensor that lies wholly within a perturbed one, and that one. It gets
            its noise from there.
        neighbours: By id, the perturbed tensors that a write to that tensor may reach.
    """

    def __init__(self, model: nn.Module, perturbed: Iterable[Tensor]) -> None:
        self.hosts: dict[int, Tensor] = {}
        self.neighbours: dict[int, set[int]] = defaultdict(set)
        chosen = set(map(id, perturbed))
        by_storage: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in chain(model.parameters(), model.buffers()):
            if not nn.parameter.is_lazy(tensor) and is_plain(tensor) and tensor.numel():
                by_storage[tensor.untyped_storage(), tensor.dtype].append(tensor)
        for tensors in by_storage.values():
            if len(tensors) > 1:
                self._sort_out(tensors, chosen)

    def _sort_out(self, tensors: list[Tensor], chosen: set[int]) -> None:
        spans = {id(tensor): _span(tensor) for tensor in tensors}
        owners: list[Tensor] = []
        for tensor in sorted(tensors, key=lambda t: (id(t) not in chosen, -t.numel())):
            ours = spans[id(tensor)]
            for owner in owners:
                theirs = spans[id(owner)]
                if ours.start < theirs.stop and theirs.start < ours.stop:
                    self.neighbours[id(tensor)].add(id(owner))
                    self.neighbours[id(owner)].add(id(tensor))
                    if _covers(owner, tensor):
                        self.hosts[id(tensor)] = owner
            if id(tensor) in chosen and id(tensor) not in self.hosts:
                owners.append(tensor)


def view_like(alias: Tensor, host: Tensor, copy_of_host: Tensor) -> Tensor:
    """Return the part of `copy_of_host` that `alias` is of `host`."""
    if not is_dense(host):
        return copy_of_host
    offset = alias.storage_offset() - host.storage_offset() + copy_of_host.storage_offset()
    return copy_of_host.as_strided(alias.shape, alias.stride(), offset)
