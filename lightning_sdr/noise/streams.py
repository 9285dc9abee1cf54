"""Streams of ε. A tensor's values depend on its name and the draw, not on who else draws.

A SplitMix64 hash of a weight's place is cut into 16-bit integers, which are looked up among the
law's quantiles. That is the same on every device, and on a CPU it beats `normal_`.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution

from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.noise.chunks import Chunk
from lightning_sdr.noise.distributions import Law, quantiles, quantiles_on
from lightning_sdr.noise.memory import is_on_host

# One random 64-bit word makes this many values.
WORD = 4
# The constants of SplitMix64 (Steele, Lea and Flood, 2014): each shift, then its multiplier.
STRIDE = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0))

_Words = NDArray[np.uint64]


def signed(word: int) -> int:
    """Torch has no arithmetic on uint64, but int64 wraps around alike."""
    return word - 2**64 if word >= 2**63 else word


def mix(words: _Words, spare: _Words) -> _Words:
    """Turn counters into random words, in place."""
    for shift, multiplier in _ROUNDS:
        words ^= np.right_shift(words, np.uint64(shift), out=spare)
        if multiplier:
            words *= np.uint64(multiplier)
    return words


def _mix_on_device(words: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if multiplier:
            words *= signed(multiplier)
    return words


class Stream:
    """Fills chunks whose pieces are whole words."""

    def __init__(self, chunks: list[Chunk], names: Sequence[str]) -> None:
        self._chunks, self._names = chunks, names
        pieces = [piece for chunk in chunks for piece in chunk.pieces]
        self._keys = np.array([derive_seed(names[piece.tensor]) for piece in pieces], np.uint64)
        shifts = np.array([(piece.offset - piece.begin) // WORD for piece in pieces], np.int64)
        self._shifts = shifts.view(np.uint64) * np.uint64(STRIDE)
        self._lengths = [np.diff([*(p.begin for p in c.pieces), c.size]) // WORD for c in chunks]
        self._counters = np.empty(0, np.uint64)

    def filled(self, law: Law, draw: str) -> Iterator[Chunk]:
        """Yield each chunk while its float32 scratch holds its ε."""
        keys = self._keys ^ np.uint64(derive_seed(draw))
        starts, first = mix(keys, np.empty_like(keys)) + self._shifts, 0
        for chunk, lengths in zip(self._chunks, self._lengths, strict=True):
            own, (out, views) = starts[first : first + len(lengths)], chunk.scratch(torch.float32)
            first += len(lengths)
            if isinstance(law, Distribution):
                for piece, view in zip(chunk.pieces, views, strict=True):
                    _sample(law, view, derive_seed(draw, self._names[piece.tensor], piece.offset))
            elif is_on_host(out):
                self._fill_on_host(law, out.numpy(), own, lengths)
            else:
                _fill_on_device(law, out, own, lengths)
            yield chunk

    def _fill_on_host(
        self, law: str, out: NDArray[np.float32], starts: _Words, lengths: NDArray[np.int64]
    ) -> None:
        count = len(out) // WORD
        if len(self._counters) < count:
            self._counters = np.arange(count, dtype=np.uint64) * np.uint64(STRIDE)
        words = self._counters[:count] + (starts.repeat(lengths) if len(starts) > 1 else starts[0])
        # Until the look-up fills it, the buffer is free for the hash to work in.
        mix(words, out.view(np.uint64)[:count])
        # No index is out of range; the default mode would copy the output to check that.
        quantiles(law).take(words.view(np.uint16), out=out, mode="wrap")


def _fill_on_device(law: str, out: Tensor, starts: _Words, lengths: NDArray[np.int64]) -> None:
    cached = type(out) is Tensor  # A fake tensor must stay out of the cache.
    table = quantiles_on(law, out.device) if cached else out.new_tensor(quantiles(law))
    words = torch.arange(len(out) // WORD, device=out.device).mul_(signed(STRIDE))
    torch._foreach_add_(words.split(lengths.tolist()), starts.view(np.int64).tolist())
    indices = _mix_on_device(words).view(torch.int16).int().bitwise_and_(0xFFFF)
    torch.index_select(table, 0, indices, out=out)


def _sample(law: Distribution, out: Tensor, seed: int) -> None:
    """A user's law keeps its own sampler, as a table would cut heavy tails short."""
    with seeded_global_generator(seed, law.mean.device):
        out.copy_(((law.sample(out.shape) - law.mean) / law.variance.sqrt()).view_as(out))
