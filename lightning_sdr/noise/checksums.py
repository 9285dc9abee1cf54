"""Finds every change to tensors without keeping a copy, writes through `.data` included."""

import ctypes
from functools import cached_property

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lightning_sdr.noise.memory import is_dense, is_on_host, is_real
from lightning_sdr.noise.streams import STRIDE, signed
from lightning_sdr.noise.weights import Weights

# On the host, each tensor's first bytes and its hash.
Sums = list[tuple[bytes, int]] | Tensor
_HEAD = 16


def _bytes(tensor: Tensor) -> memoryview:
    # Not through `numpy()`, after which the storage could never be resized again.
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


class Checksums:
    """The tensors must stay where they are in memory for as long as this is used."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    @cached_property
    def _memory(self) -> list[memoryview | None]:
        return [_bytes(t) if t.numel() and is_dense(t) else None for t in self._weights.tensors]

    def _sum(self, at: int) -> tuple[bytes, int]:
        memory = self._memory[at] or _bytes(_copy := self._weights.tensors[at].contiguous())
        return memory[:_HEAD].tobytes(), xxh3_64_intdigest(memory)

    def take(self) -> Sums:
        """This does not wait for a device, but comparing does."""
        on_host = is_on_host(self._weights.tensors[0])
        return list(map(self._sum, range(len(self._memory)))) if on_host else self._on_device()

    def same(self, then: Sums) -> list[int]:
        """The opposite of `differing`, for when nearly all will differ."""
        if not isinstance(then, list):
            return sorted(set(range(len(self._weights.tensors))).difference(self.differing(then)))
        pairs = enumerate(zip(self._memory, then, strict=True))
        likely = (at for at, (it, (head, _)) in pairs if not it or it[:_HEAD].tobytes() == head)
        return [at for at in likely if self._sum(at) == then[at]]

    @cached_property
    def _tables(self) -> tuple[Tensor, list[Tensor]]:
        """An odd factor for each word of a chunk, and each piece's last word."""
        chunks, like = self._weights.chunks, self._weights.tensors[0]
        ends = [[*(piece.begin for piece in chunk.pieces[1:]), chunk.size] for chunk in chunks]
        lasts = [[end * like.itemsize // 8 - 1 for end in some] for some in ends]
        odd = torch.arange(1, 2 * max(map(max, lasts), default=0) + 2, 2, device=like.device)
        return odd.mul_(signed(STRIDE)), [torch.tensor(some, device=like.device) for some in lasts]

    def _on_device(self) -> Tensor:
        """Return its chunk's running sum at the end of each piece."""
        factors, lasts = self._tables
        sums = []
        for chunk, last in zip(self._weights.chunks, lasts, strict=True):
            words = chunk.gather(self._weights.tensors).view(torch.int64)
            words *= factors[: len(words)]
            # Were the sum linear, two changed signs could cancel.
            sums.append(words.bitwise_xor_(words >> 29).cumsum_(0).index_select(0, last))
        return sums[0] if len(sums) == 1 else torch.cat([factors[:0], *sums])

    def differing(self, then: Sums) -> list[int]:
        """Return the positions of the tensors that have changed since `then` was taken."""
        now = self.take()
        if isinstance(now, list) or isinstance(then, list):
            return [] if now == then else [at for at, it in enumerate(then) if it != now[at]]
        if not is_real(now):
            return []
        moves, changed = iter((now - then).tolist()), set()
        for chunk in self._weights.chunks:
            before = 0
            for piece, move in zip(chunk.pieces, moves, strict=False):
                if move != before:
                    changed.add(piece.tensor)
                before = move
        return sorted(changed)
