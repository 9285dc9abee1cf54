"""Notices when a model has changed so that its selection is out of date."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, methodcaller

import torch
from torch import Tensor, nn

# Its only home in torch 2.5.
from torch.distributed._composable.fsdp import FSDPModule  # type: ignore[attr-defined]
from torch.nn.parameter import is_lazy

from lightning_sdr.noise import shards
from lightning_sdr.noise.selection import Slot

_tables = attrgetter("_parameters", "_modules")
_values = methodcaller("values")


class Snapshot:
    """It runs every step, so its loops are C's."""

    def __init__(self, model: nn.Module, slots: Sequence[Slot]) -> None:
        self._modules = list(model.modules())
        self._sharded = [module for module in self._modules if isinstance(module, FSDPModule)]
        parameters = [slot.parameter for slot in slots]
        self._lazy = list(filter(is_lazy, parameters))
        self._parameters = [p for p in parameters if not is_lazy(p) and p.layout == torch.strided]
        moving = {id(slot.parameter) for slot in slots if slot.wanders}
        self._wandering = [p for p in self._parameters if id(p) in moving]
        self._settled = [p for p in self._parameters if id(p) not in moving]
        self._taken = self._take()

    def _take(self) -> list[object]:
        tables = list(filter(None, chain.from_iterable(map(_tables, self._modules))))
        weights = map(shards.local, self._settled) if self._sharded else self._settled
        return [
            *chain.from_iterable(tables),
            *map(id, chain.from_iterable(map(_values, tables))),
            *map(attrgetter("requires_grad", "shape"), self._parameters),
            *map(Tensor.untyped_storage, weights),
            *map(attrgetter("device", "dtype"), self._wandering),
            *map(is_lazy, self._lazy),
        ]

    def reshard(self) -> None:
        """Drop FSDP2's gathered copies, which would hide a change to the shards."""
        for module in self._sharded:
            module.reshard()

    def matches(self) -> bool:
        self.reshard()
        return self._take() == self._taken
