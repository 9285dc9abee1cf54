"""Many tensors pass through one small flat buffer in turns, so that few operations serve all."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

# A buffer that fits a CPU's cache, or keeps a GPU's launches few.
_CPU_SCRATCH = 2**17
_ACCELERATOR_SCRATCH = 2**24

# Axes 1 and 3 run through one group of weights, and axes 0 and 2 tell the groups apart.
GroupShape = tuple[int, int, int, int]


class Groups:
    """The groups in a flat tensor, as runs of like ones. Only `reduce` launches once a run."""

    def __init__(self, shapes: Sequence[GroupShape] = ()) -> None:
        self.shapes = list(shapes)
        self._sizes: Tensor | None = None

    def append(self, count: int, like: GroupShape) -> None:
        if self.shapes and self.shapes[-1][1:] == like[1:]:
            count += self.shapes.pop()[0]
        self.shapes.append((count, *like[1:]))

    def sizes(self, like: Tensor) -> Tensor:
        """Count each group's weights."""
        if self._sizes is None:
            self._sizes = torch.cat([like.new_full((a * b,), n * m) for a, n, b, m in self.shapes])
        return self._sizes

    def split(self, flat: Tensor) -> list[Tensor]:
        return _split(flat, self.shapes)

    def reduce(self, operation: Callable[..., Tensor], *flats: Tensor) -> Tensor:
        """Return one value for each group, flat. `operation` reduces axes 1 and 3."""
        runs = [operation(*run).flatten() for run in zip(*map(self.split, flats), strict=True)]
        return torch.cat(runs) if len(runs) > 1 else runs[0]

    def sums(self, flat: Tensor) -> Tensor:
        return self.reduce(lambda run: run.sum([1, 3]), flat)

    def apply_(self, foreach: Callable[..., object], flat: Tensor, per_group: Tensor) -> Tensor:
        """Combine each weight in place with its group's value."""
        foreach(self.split(flat), _split(per_group, [(a, 1, b, 1) for a, _, b, _ in self.shapes]))
        return flat


def _split(flat: Tensor, shapes: Sequence[GroupShape]) -> list[Tensor]:
    if len(shapes) == 1:
        return [flat.view(shapes[0])]
    return list(map(Tensor.view, flat.split(list(map(math.prod, shapes))), shapes))


class Piece(NamedTuple):
    """Some rows of a tensor, or all of it.

    Attributes:
        tensor: That tensor's position.
        offset: How many of its elements come before.
        begin: Where the piece begins in the buffer.
    """

    tensor: int
    rows: slice | None
    shape: tuple[int, ...]
    offset: int
    begin: int


class Chunk:
    """The pieces that fill the buffer once.

    Attributes:
        memo: Whatever a rule keeps from one of its methods for another.
    """

    def __init__(self, buffer: Callable[[torch.dtype], Tensor]) -> None:
        self.pieces: list[Piece] = []
        self.groups = Groups()
        self.size = self.padding = 0
        self.memo: tuple[Tensor, ...] = ()
        self._buffer = buffer
        self._views: dict[torch.dtype, tuple[Tensor, list[Tensor]]] = {}

    def scratch(self, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """Return the buffer, flat and cut into the pieces' shapes."""
        if dtype not in self._views:
            flat = self._buffer(dtype)[: self.size]
            views = [flat[p.begin :][: math.prod(p.shape)].view(p.shape) for p in self.pieces]
            self._views[dtype] = flat, views
        return self._views[dtype]

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Cut the pieces from tensors of the packed ones' shapes. A scalar stands for all."""
        return [
            tensors[at] if rows is None or not tensors[at].dim() else tensors[at][rows]
            for at, rows, _, _, _ in self.pieces
        ]

    def gather(self, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        flat, views = self.scratch(dtype or tensors[0].dtype)
        if self.padding:
            flat.zero_()
        torch._foreach_copy_(views, self.of(tensors))
        return flat

    @contextmanager
    def editing(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield the pieces flat, to change in place. A lone one skips the buffer."""
        first, *others = own = self.of(tensors)
        if not others and first.dtype == dtype and first.is_contiguous():
            yield first.view(-1)
        else:
            yield self.gather(tensors, dtype)
            torch._foreach_copy_(own, self.scratch(dtype)[1])


def _cut(shape: Sequence[int], unit: int, limit: int) -> Iterator[tuple[slice | None, int]]:
    """Yield rows and their count. Each piece but the last is a multiple of `unit` elements."""
    if math.prod(shape) <= limit:
        yield None, shape[0] if shape else 1
        return
    row = math.prod(shape[1:])
    granule = math.lcm(row, unit)
    step = max(1, limit // granule) * granule // row
    for first in range(0, shape[0], step):
        yield slice(first, first + step), min(step, shape[0] - first)


def pack(tensors: Sequence[Tensor], shapes: Sequence[GroupShape]) -> list[Chunk]:
    """Lay the tensors out, like groups together. A piece is padded to whole groups."""
    device = tensors[0].device
    limit = _CPU_SCRATCH if device.type == "cpu" else _ACCELERATOR_SCRATCH
    buffers: dict[torch.dtype, Tensor] = {}

    def buffer(dtype: torch.dtype) -> Tensor:
        if dtype not in buffers:
            buffers[dtype] = torch.empty(room, dtype=dtype, device=device)
        return buffers[dtype]

    chunks: list[Chunk] = []
    present = [at for at, tensor in enumerate(tensors) if tensor.numel()]
    for at in sorted(present, key=lambda at: shapes[at][1:]):
        whole, unit, offset = tensors[at].shape, math.prod(shapes[at][1:]), 0
        for rows, count in _cut(whole, unit, limit):
            shape = (count, *whole[1:]) if whole else ()
            size = math.prod(shape)
            padding = -size % unit
            if not chunks or chunks[-1].size + size > limit:
                chunks.append(Chunk(buffer))
            chunk = chunks[-1]
            chunk.pieces.append(Piece(at, rows, shape, offset, chunk.size))
            chunk.groups.append((size + padding) // unit, shapes[at])
            chunk.size, chunk.padding = chunk.size + size + padding, chunk.padding + padding
            offset += size
    room = max((chunk.size for chunk in chunks), default=0)
    return chunks
