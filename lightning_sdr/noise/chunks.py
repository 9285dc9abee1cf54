"""Cuts many tensors into pieces, and packs those into turns of one small buffer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

# A buffer that fits a CPU's cache, or keeps a GPU's launches few.
_CPU_SCRATCH = 2**17
_ACCELERATOR_SCRATCH = 2**22
# One random 64-bit word makes this many values, so pieces keep their place within a word.
WORD = 4

Index = tuple[slice, ...]


def scratch_limit(device: torch.device) -> int:
    return _CPU_SCRATCH if device.type == "cpu" else _ACCELERATOR_SCRATCH


def pieces(shape: Sequence[int], limit: int, axes: int | None = None) -> Iterator[Index]:
    """Cut a shape, in order, into parts of at most `limit` elements. () is the whole.

    Only the first `axes` axes are cut, so a part may then be larger.
    """
    axes = len(shape) if axes is None else axes
    if math.prod(shape) <= limit:
        yield ()
        return
    axis = next((a for a in range(axes) if math.prod(shape[a + 1 :]) <= limit), axes - 1)
    rows = max(1, limit // math.prod(shape[axis + 1 :]))
    for *outer, row in product(*map(range, shape[:axis]), range(0, shape[axis], rows)):
        yield (*(slice(at, at + 1) for at in outer), slice(row, row + rows))


class Piece(NamedTuple):
    """Part of a tensor.

    Attributes:
        tensor: That tensor's position.
        place: Cuts the piece from it.
        offset: How many of its elements come before.
        begin: Where the piece begins in the buffer; `end` is where it ends.
    """

    tensor: int
    place: Index
    offset: int
    begin: int
    end: int


@dataclass
class Chunk:
    """Pieces that fill the buffer once. `views` is the buffer, cut into their shapes."""

    pieces: list[Piece] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)

    @property
    def size(self) -> int:
        """How much of the buffer is used, in whole words."""
        return -(-self.pieces[-1].end // WORD) * WORD if self.pieces else 0

    def views_of(self, buffer: Tensor) -> list[Tensor]:
        pairs = zip(self.pieces, self.views, strict=True)
        return [buffer[piece.begin : piece.end].view_as(view) for piece, view in pairs]

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[at][place] if place else tensors[at] for at, place, _, _, _ in self.pieces]


def pack(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Chunk]]:
    """Return a float32 buffer, and the chunks that take turns in it."""
    limit = scratch_limit(tensors[0].device)
    room = min(limit, sum(tensor.numel() + WORD for tensor in tensors)) + 2 * WORD
    scratch = torch.zeros(room, dtype=torch.float32, device=tensors[0].device)
    chunks = [Chunk()]
    for at, tensor in enumerate(tensors):
        offset = 0
        for place in pieces(tensor.shape, limit):
            piece = tensor[place]
            if chunks[-1].size + piece.numel() > limit:
                chunks.append(Chunk())
            begin = chunks[-1].size + offset % WORD
            end = begin + piece.numel()
            chunks[-1].pieces.append(Piece(at, place, offset, begin, end))
            chunks[-1].views.append(scratch[begin:end].view(piece.shape))
            offset += piece.numel()
    return scratch, chunks
