"""What a rule's batched methods work on."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_sdr.noise import shards
from lightning_sdr.noise.chunks import Chunk, Groups, GroupShape, pack
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.distributions import Law
from lightning_sdr.noise.streams import WORD, Stream


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def norms(tensors: Sequence[Tensor], order: int = 2) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), order, dtype=wide(tensors[0].dtype)))


class Weights:
    """Plain tensors of one device and dtype, each with its context. Use them under `no_grad`.

    Attributes:
        shared_by: The processes that hold the other parts of each tensor, under FSDP2.
        again: They are copies, on which the latest draw is made once more.
    """

    def __init__(
        self,
        tensors: list[Tensor],
        contexts: list[WeightContext],
        shared_by: tuple[ProcessGroup, ...] = (),
        again: bool = False,
    ) -> None:
        self.tensors, self.contexts = tensors, contexts
        self.shared_by, self.again = shared_by, again
        self.clock, self.dtype = contexts[0].clock, tensors[0].dtype
        self._subsets: dict[tuple[int, ...], Weights] = {}
        self._packed: dict[object, list[Chunk]] = {}

    def __iter__(self) -> Iterator[tuple[Tensor, WeightContext]]:
        return zip(self.tensors, self.contexts, strict=True)

    def only(self, positions: tuple[int, ...]) -> "Weights":
        if positions not in self._subsets:
            tensors = [self.tensors[at] for at in positions]
            contexts = [self.contexts[at] for at in positions]
            self._subsets[positions] = Weights(tensors, contexts, self.shared_by)
        return self._subsets[positions]

    @cached_property
    def chunks(self) -> list[Chunk]:
        """For work on each weight by itself."""
        return pack(self.tensors, [(1, WORD, 1, 1)] * len(self.tensors))

    def grouped(self, shape_of: Callable[[Tensor, WeightContext], GroupShape]) -> list[Chunk]:
        """For work on groups of weights, which no chunk parts."""
        if shape_of not in self._packed:
            self._packed[shape_of] = pack(self.tensors, [shape_of(*pair) for pair in self])
        return self._packed[shape_of]

    def forget_memos(self) -> None:
        """Call it when the weights have changed since the rule last saw them."""
        for chunk in (chunk for chunks in self._packed.values() for chunk in chunks):
            chunk.memo = ()

    def rms(self, factor: float) -> list[Tensor]:
        """Return that multiple of each whole tensor's root mean square, in float32."""
        sizes = norms(self.tensors).float()
        if self.shared_by:
            sizes = shards.sum_over(self.shared_by, sizes.square()).sqrt()
        return list(sizes.mul_(self._shares).mul_(factor).unbind())

    @cached_property
    def _shares(self) -> Tensor:
        shares = [1 / math.sqrt(context.shape.numel()) for context in self.contexts]
        return torch.tensor(shares, dtype=torch.float32, device=self.tensors[0].device)

    def per_group(
        self,
        shape_of: Callable[[Tensor, WeightContext], GroupShape],
        measure: Callable[[Groups, Tensor], Tensor],
    ) -> list[Tensor]:
        """Return what `measure` makes of each tensor's groups. It may overwrite its input."""
        chunks, order = self.grouped(shape_of), {}
        found = [measure(c.groups, c.gather(self.tensors, wide(self.dtype))) for c in chunks]
        for at in (piece.tensor for chunk in chunks for piece in chunk.pieces):
            order[at] = math.prod(shape_of(self.tensors[at], self.contexts[at])[::2])
        parts = torch.cat(found).split(list(order.values())) if found else ()
        by_position = dict(zip(order, parts, strict=True))
        # FSDP2 may leave a process an empty shard.
        return [by_position.get(at, tensor) for at, tensor in enumerate(self.tensors)]

    def per_channel(self, measure: Callable[[Groups, Tensor], Tensor]) -> list[Tensor]:
        """The same for the output channels, in shapes that broadcast."""
        found = zip(self.per_group(channels, measure), self, strict=True)
        return [c.layout.spread(part, w.shape) if w.numel() else w for part, (w, c) in found]

    @cached_property
    def _stream(self) -> Stream:
        return Stream(self.chunks, [context.name for context in self.contexts])

    @cached_property
    def _cut(self) -> set[int]:
        return {piece.tensor for chunk in self.chunks for piece in chunk.pieces if piece.rows}

    def add_noise(self, sigmas: list[Tensor], law: Law) -> None:
        """Add σ·ε to each tensor, where its σ broadcasts to it."""
        sigmas = sigmas.copy()
        for at in self._cut:
            sigmas[at] = sigmas[at].expand_as(self.tensors[at])
        for chunk in self._stream.filled(law, self.clock.draw):
            own, (flat, noise) = chunk.of(self.tensors), chunk.scratch(torch.float32)
            if flat.is_cpu or self.dtype.itemsize >= flat.itemsize:
                torch._foreach_addcmul_(own, chunk.of(sigmas), noise)
            else:  # A GPU adds lists in one launch only if they have one dtype.
                torch._foreach_mul_(noise, chunk.of(sigmas))
                scaled = flat.clone()
                chunk.gather(self.tensors, flat.dtype).add_(scaled)
                torch._foreach_copy_(own, noise)


def channels(weight: Tensor, context: WeightContext) -> GroupShape:
    return context.layout.channels(weight.shape)
