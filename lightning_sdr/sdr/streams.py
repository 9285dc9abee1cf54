"""Streams of ε. A key starts one, and its values do not depend on who else draws."""

import hashlib
import struct
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.sdr.distributions import Law, quantiles, quantiles_on

_WORDS = struct.Struct("<4Q")


class Stream(Protocol):
    def start(self, key: str) -> None: ...

    def fill(self, begin: int, end: int) -> None:
        """Write the next values into that part of the scratch buffer."""


class _TableStream:
    """Raw 16-bit integers, looked up among the quantiles: half the time of `normal_` on a CPU."""

    def __init__(self, law: str, scratch: Tensor) -> None:
        self._table = quantiles(law)
        self._scratch = scratch.numpy()
        self._bits = np.random.SFC64(0)
        self._state = self._bits.state
        self._none = self._spare = np.empty(0, np.uint16)

    def start(self, key: str) -> None:
        # A hash fills the whole state, so the generator needs no warming up.
        digest = hashlib.blake2b(key.encode(), digest_size=_WORDS.size).digest()
        self._state["state"]["state"] = _WORDS.unpack(digest)  # type: ignore[typeddict-item]
        self._bits.state = self._state
        self._spare = self._none

    def fill(self, begin: int, end: int) -> None:
        count, spare = end - begin, len(self._spare)
        integers = self._bits.random_raw((count - spare + 3) // 4).view(np.uint16)
        if spare:
            integers = np.concatenate([self._spare, integers])
        self._spare = integers[count:]
        # No index is out of range; the default mode would copy the output to check that.
        self._table.take(integers[:count], out=self._scratch[begin:end], mode="wrap")


class _TorchStream:
    """The device's own generator."""

    def __init__(self, law: str, scratch: Tensor) -> None:
        self._law, self._scratch = law, scratch
        self._generator = torch.Generator("cpu" if scratch.is_meta else scratch.device)

    def start(self, key: str) -> None:
        self._generator.manual_seed(derive_seed(key))

    def fill(self, begin: int, end: int) -> None:
        out = self._scratch[begin:end]
        if self._law == "gaussian":
            out.normal_(generator=self._generator)
            return
        real = type(out) is Tensor  # A fake tensor must stay out of the cache.
        table = (
            quantiles_on(self._law, out.device) if real else out.new_tensor(quantiles(self._law))
        )
        indices = torch.empty_like(out, dtype=torch.int32)
        torch.index_select(
            table, 0, indices.random_(len(table), generator=self._generator), out=out
        )


class _DistributionStream:
    """A user's law keeps its own sampler, as a table would cut heavy tails short."""

    def __init__(self, law: Distribution, scratch: Tensor) -> None:
        self._law, self._scratch = law, scratch
        self._mean, self._std = float(law.mean), float(law.variance) ** 0.5
        self._seed = 0

    def start(self, key: str) -> None:
        self._seed = derive_seed(key)

    def fill(self, begin: int, end: int) -> None:
        self._seed = derive_seed(self._seed, "next")
        # A Distribution draws from the global generator only, so lend it our seed.
        with seeded_global_generator(self._seed, self._law.mean.device):
            values = self._law.sample(torch.Size([end - begin])).flatten()
        self._scratch[begin:end] = (values - self._mean) / self._std


def is_readable(tensor: Tensor) -> bool:
    """Whether the host can read the values without waiting for a device."""
    return tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter)


def stream_for(law: Law, scratch: Tensor) -> Stream:
    if isinstance(law, Distribution):
        return _DistributionStream(law, scratch)
    return (_TableStream if is_readable(scratch) else _TorchStream)(law, scratch)
