"""Streams of ε. A tensor's values depend on its name and the draw, not on who else draws."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from typing_extensions import override

from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.noise.chunks import WORD, Chunk
from lightning_sdr.noise.distributions import Law, quantiles, quantiles_on

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
_SHIFTS = (np.uint64(30), np.uint64(27), np.uint64(31))

_Words = np.ndarray[tuple[int, ...], np.dtype[np.uint64]]


def mix(words: _Words, spare: _Words) -> _Words:
    """Turn counters into random words, in place."""
    words ^= np.right_shift(words, _SHIFTS[0], out=spare)
    words *= _MULTIPLIERS[0]
    words ^= np.right_shift(words, _SHIFTS[1], out=spare)
    words *= _MULTIPLIERS[1]
    words ^= np.right_shift(words, _SHIFTS[2], out=spare)
    return words


class Stream(ABC):
    def __init__(self, law: Law, scratch: Tensor, chunks: list[Chunk], names: Sequence[str]):
        self._law, self._scratch, self._chunks, self._names = law, scratch, chunks, names

    @abstractmethod
    def filled(self, draw: str) -> Iterator[Chunk]:
        """Yield each chunk while the scratch buffer holds its ε."""


class _TableStream(Stream):
    """Random 16-bit integers, looked up among the quantiles: on a CPU that beats `normal_`.

    The integers are a hash of a counter, so a chunk of many tensors needs no call for each.
    """

    def __init__(self, law: str, scratch: Tensor, chunks: list[Chunk], names: Sequence[str]):
        super().__init__(law, scratch, chunks, names)
        self._table = quantiles(law)
        pieces = [piece for chunk in chunks for piece in chunk.pieces]
        keys = list(map(derive_seed, names))
        self._keys = np.array([keys[piece.tensor] for piece in pieces], np.uint64)
        shifts = np.array([(piece.offset - piece.begin) // WORD for piece in pieces])
        self._shifts = shifts.astype(np.uint64) * _STRIDE
        self._lengths = [
            np.diff([*(piece.begin // WORD for piece in chunk.pieces), chunk.size // WORD])
            for chunk in chunks
        ]
        self._counters = np.arange(len(scratch) // WORD, dtype=np.uint64) * _STRIDE

    @override
    def filled(self, draw: str) -> Iterator[Chunk]:
        keys = self._keys ^ np.uint64(derive_seed(draw))
        starts = mix(keys, np.empty_like(keys)) + self._shifts
        out, first = self._scratch.numpy(), 0
        # Until the look-up fills it, the buffer is free for the hash to work in.
        spare = out[: len(out) // 2 * 2].view(np.uint64)
        room = np.empty_like(self._counters)
        for chunk, lengths in zip(self._chunks, self._lengths, strict=True):
            own, count = starts[first : first + len(lengths)], chunk.size // WORD
            first += len(lengths)
            spread = own.repeat(lengths) if len(own) > 1 else own[0]
            words = mix(np.add(self._counters[:count], spread, out=room[:count]), spare[:count])
            # No index is out of range; the default mode would copy the output to check that.
            self._table.take(words.view(np.uint16), out=out[: count * WORD], mode="wrap")
            yield chunk


class _SeededStream(Stream):
    """Seeds a generator for each piece: the device's own, or the global one for a user's law.

    Such a law keeps its own sampler, as a table would cut heavy tails short.
    """

    @override
    def filled(self, draw: str) -> Iterator[Chunk]:
        generator = torch.Generator("cpu" if self._scratch.is_meta else self._scratch.device)
        for chunk in self._chunks:
            for piece, out in zip(chunk.pieces, chunk.views, strict=True):
                seed = derive_seed(draw, self._names[piece.tensor], piece.offset)
                if isinstance(self._law, Distribution):
                    _sample(self._law, out, seed)
                else:
                    _look_up(self._law, out, generator.manual_seed(seed))
            yield chunk


def _sample(law: Distribution, out: Tensor, seed: int) -> None:
    with seeded_global_generator(seed, law.mean.device):
        out.copy_(((law.sample(out.shape) - law.mean) / law.variance.sqrt()).view_as(out))


def _look_up(law: str, out: Tensor, generator: torch.Generator) -> None:
    if law == "gaussian":
        out.normal_(generator=generator)
        return
    real = type(out) is Tensor  # A fake tensor must stay out of the cache.
    table = quantiles_on(law, out.device) if real else out.new_tensor(quantiles(law))
    indices = out.new_empty(out.numel(), dtype=torch.int32).random_(len(table), generator=generator)
    torch.index_select(table, 0, indices, out=out.view(-1))


def is_readable(tensor: Tensor) -> bool:
    """Whether the host can read the values without waiting for a device."""
    return tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter)


def stream_for(law: Law, scratch: Tensor, chunks: list[Chunk], names: Sequence[str]) -> Stream:
    if isinstance(law, str) and is_readable(scratch):
        return _TableStream(law, scratch, chunks, names)
    return _SeededStream(law, scratch, chunks, names)
