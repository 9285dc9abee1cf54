"""Notices when a model has changed, so that its selection of parameters is out of date."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, methodcaller

import torch
from torch import Tensor, nn

# Its only home in torch 2.5.
from torch.distributed._composable.fsdp import FSDPModule  # type: ignore[attr-defined]
from torch.nn.parameter import is_lazy

from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import is_plain
from lightning_sdr.noise.model.selection import Slot

_tables = attrgetter("_parameters", "_modules")
_values = methodcaller("values")


def sharded_modules(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


class ChangeDetector:
    """Compares names, identities, shapes and addresses with those that it first saw.

    It runs before every draw, so it loops with `map`, which is several times faster than Python.
    """

    def __init__(self, model: nn.Module, slots: Sequence[Slot]) -> None:
        # TorchScript keeps a module's tables in C++, where nothing can be added to them.
        self._modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
        self._sharded = sharded_modules(model)
        self._lazy = [slot.parameter for slot in slots if is_lazy(slot.parameter)]
        self._parameters: list[Tensor] = []
        self._at_one_address: list[Tensor] = []
        self._without_address: list[Tensor] = []
        for slot in slots:
            if not is_lazy(parameter := slot.parameter) and parameter.layout == torch.strided:
                self._parameters.append(parameter)
                stays = is_plain(shards.local(parameter)) and not slot.in_rnn
                (self._at_one_address if stays else self._without_address).append(parameter)
        # While the old memory is alive, new memory cannot have its address.
        self._memory = [shards.local(p).untyped_storage() for p in self._at_one_address]
        self._split = any(map(shards.split_axes, self._parameters)) or bool(self._sharded)
        self._first = self._describe()

    def _describe(self) -> list[object]:
        tables = list(filter(None, chain.from_iterable(map(_tables, self._modules))))
        parts = map(shards.local, self._at_one_address) if self._split else self._at_one_address
        return [
            *chain.from_iterable(tables),
            *map(id, chain.from_iterable(map(_values, tables))),
            *map(attrgetter("requires_grad"), self._parameters),
            *map(attrgetter("shape"), self._parameters),
            *map(Tensor.data_ptr, parts),
            *map(attrgetter("device", "dtype"), self._without_address),
            *map(is_lazy, self._lazy),
        ]

    def reshard(self) -> None:
        """Drop FSDP2's gathered copies, which would hide a change to the shards."""
        for module in self._sharded:
            module.reshard()

    def has_changed(self) -> bool:
        self.reshard()
        return self._describe() != self._first
