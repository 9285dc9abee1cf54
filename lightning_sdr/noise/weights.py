"""Many tensors worked on at once, through a scratch buffer much smaller than they are."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from lightning_sdr.noise.chunks import Chunk, pack
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.distributions import Law
from lightning_sdr.noise.streams import Stream, stream_for

# An entry this large, such as -inf, is a mask and no weight.
MASK_SIZE = 1e9


class Weights:
    """Tensors on one device, each with its context. Call the methods under `no_grad`."""

    def __init__(self, tensors: list[Tensor], contexts: list[WeightContext]) -> None:
        self.tensors = tensors
        self.contexts = contexts
        self._streams: dict[Law, Stream] = {}

    def __iter__(self) -> Iterator[tuple[Tensor, WeightContext]]:
        return zip(map(Tensor.detach, self.tensors), self.contexts, strict=True)

    @cached_property
    def packed(self) -> tuple[Tensor, list[Chunk]]:
        """The scratch buffer and its chunks."""
        return pack(self.tensors)

    @cached_property
    def _cut(self) -> set[int]:
        return {piece.tensor for chunk in self.packed[1] for piece in chunk.pieces if piece.place}

    def add_noise(self, sigmas: list[Tensor], law: Law) -> None:
        """Add σ·ε to each tensor, where its σ broadcasts to it."""
        if law not in self._streams:
            names = [context.name for context in self.contexts]
            self._streams[law] = stream_for(law, *self.packed, names)
        sigmas, scratch, like = sigmas.copy(), self.packed[0], self.tensors[0]
        for at in self._cut:
            sigmas[at] = sigmas[at].expand_as(self.tensors[at])
        for chunk in self._streams[law].filled(self.contexts[0].clock.draw):
            if like.is_cpu or like.dtype == scratch.dtype:
                torch._foreach_addcmul_(chunk.of(self.tensors), chunk.of(sigmas), chunk.views)
            else:  # A GPU fuses a list's operations only if all its tensors have one dtype.
                torch._foreach_mul_(chunk.views, chunk.of(sigmas))
                noise = scratch[: chunk.size].to(like.dtype)
                torch._foreach_add_(chunk.of(self.tensors), chunk.views_of(noise))
