"""Many tensors worked on at once, through a scratch buffer much smaller than they are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from lightning_sdr.sdr.context import WeightContext
from lightning_sdr.sdr.distributions import Law
from lightning_sdr.sdr.streams import Stream, stream_for

# A buffer that fits a CPU's cache, or keeps a GPU's launches few.
_CPU_SCRATCH = 2**16
_ACCELERATOR_SCRATCH = 2**22

# An entry this large, such as -inf, is a mask and no weight.
MASK_SIZE = 1e9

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


@dataclass
class Chunk:
    """Pieces that fill the scratch buffer once.

    Attributes:
        parts: Each piece's tensor, by its position, and its place in that tensor.
        spans: Each piece's place in the buffer, and its tensor's name if it begins that tensor.
        views: The buffer, cut into the pieces' shapes.
    """

    parts: list[tuple[int, Index]] = field(default_factory=list)
    spans: list[tuple[int, int, str | None]] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.spans[-1][1] if self.spans else 0

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[at][index] if index else tensors[at] for at, index in self.parts]


class Weights:
    """Tensors on one device, each with its context. Call the methods under `no_grad`."""

    def __init__(self, tensors: list[Tensor], contexts: list[WeightContext]) -> None:
        self.tensors = tensors
        self.contexts = contexts
        self._streams: dict[Law, Stream] = {}

    def __iter__(self) -> Iterator[tuple[Tensor, WeightContext]]:
        return zip(map(Tensor.detach, self.tensors), self.contexts, strict=True)

    @cached_property
    def scratch(self) -> Tensor:
        device = self.tensors[0].device
        size = min(scratch_limit(device), sum(map(Tensor.numel, self.tensors)))
        return torch.empty(size, dtype=torch.float32, device=device)

    @cached_property
    def chunks(self) -> list[Chunk]:
        chunks, limit = [Chunk()], len(self.scratch)
        for at, (tensor, context) in enumerate(self):
            for number, index in enumerate(pieces(tensor.shape, limit)):
                piece = tensor[index]
                if chunks[-1].size + piece.numel() > limit:
                    chunks.append(Chunk())
                chunk = chunks[-1]
                begin, end = chunk.size, chunk.size + piece.numel()
                chunk.parts.append((at, index))
                chunk.spans.append((begin, end, None if number else context.name))
                chunk.views.append(self.scratch[begin:end].view(piece.shape))
        return chunks

    @cached_property
    def _cut(self) -> set[int]:
        return {at for chunk in self.chunks for at, index in chunk.parts if index}

    def add_noise(self, sigmas: list[Tensor], law: Law) -> None:
        """Add σ·ε to each tensor, where its σ broadcasts to it."""
        if law not in self._streams:
            self._streams[law] = stream_for(law, self.scratch)
        stream, draw = self._streams[law], self.contexts[0].clock.draw
        sigmas = sigmas.copy()
        for at in self._cut:
            sigmas[at] = sigmas[at].expand_as(self.tensors[at])
        for chunk in self.chunks:
            for begin, end, name in chunk.spans:
                if name is not None:
                    stream.start(f"{draw}/{name}")
                stream.fill(begin, end)
            torch._foreach_addcmul_(chunk.of(self.tensors), chunk.of(sigmas), chunk.views)
