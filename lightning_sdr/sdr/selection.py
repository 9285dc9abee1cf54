"""Which parameters get noise, followed through freezing, pruning, tying and moves."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, methodcaller

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

from lightning_sdr._names import matching, plain_name
from lightning_sdr.sdr import shards
from lightning_sdr.sdr.rule import Rule


@dataclass(eq=False)
class Slot:
    """One selected parameter. `sigma` is this process's part, and None until it first trains."""

    parameter: nn.Parameter
    names: list[str] = field(default_factory=list)
    padding_row: int | None = None
    early: bool = False
    sigma: Tensor | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def trainable(self) -> bool:
        parameter = self.parameter
        return parameter.requires_grad and not is_lazy(parameter) and parameter.numel() > 0


def _floating_parameters(model: nn.Module) -> list[Slot]:
    slots: dict[int, Slot] = {}
    averages: tuple[str, ...] = ()
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(module, AveragedModel):
            averages += (prefix,)
        if prefix.startswith(averages):
            continue
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if not parameter.is_floating_point():
                continue
            slot = slots.setdefault(id(parameter), Slot(parameter))
            unpruned = key.removesuffix("_orig")
            if unpruned != key and hasattr(module, f"{unpruned}_mask"):
                slot.names.append(plain_name(prefix + unpruned))
            slot.names.append(plain_name(prefix + key))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and unpruned == "weight":
                slot.padding_row = module.padding_idx
    return list(slots.values())


def select(model: nn.Module, rule: Rule, previous: list[Slot] | None) -> list[Slot]:
    """Return the matching parameters in registration order, each with the state it had before."""
    slots = _floating_parameters(model)
    names = [name for slot in slots for name in slot.names]

    def named_by(argument: str, globs: list[str]) -> set[str]:
        # Only the first selection must match: a run may later remove what a glob named.
        return matching(argument, globs, names, "parameter", required=previous is None)

    included = set(names) if rule.include is None else named_by("include", rule.include)
    excluded = named_by("exclude", rule.exclude or [])
    slots = [s for s in slots if included.intersection(s.names) and excluded.isdisjoint(s.names)]

    if previous is None:
        if not slots:
            raise ValueError(
                f"include={rule.include} and exclude={rule.exclude} leave none of the model's "
                "floating-point parameters for SDR; select at least one."
            )
        for slot in slots[: len(slots) // 2]:
            slot.early = True
        return slots
    by_identity = {id(slot.parameter): slot for slot in previous}
    by_name = {slot.name: slot for slot in previous}
    for slot in slots:
        if old := by_identity.get(id(slot.parameter), by_name.get(slot.name)):
            slot.early, slot.sigma = old.early, old.sigma
    return slots


_tables = attrgetter("_parameters", "_modules")
_values = methodcaller("values")


class Fingerprint:
    """Notices when a selection is out of date. It runs every step, so its loops are C's."""

    def __init__(self, model: nn.Module, slots: Iterable[Slot]) -> None:
        self._modules = list(model.modules())
        self._sharded = [module for module in self._modules if isinstance(module, FSDPModule)]
        parameters = [slot.parameter for slot in slots]
        self._lazy = list(filter(is_lazy, parameters))
        self._parameters = [parameter for parameter in parameters if not is_lazy(parameter)]
        self._taken = self._take()

    def _take(self) -> list[object]:
        tables = list(chain.from_iterable(map(_tables, self._modules)))
        weights = map(shards.local, self._parameters) if self._sharded else self._parameters
        return [
            *chain.from_iterable(map(methodcaller("keys"), tables[::2])),
            *map(id, chain.from_iterable(map(_values, tables))),
            *map(attrgetter("requires_grad"), self._parameters),
            *map(Tensor.untyped_storage, weights),
            *map(is_lazy, self._lazy),
        ]

    def reshard(self) -> None:
        """Drop FSDP2's gathered copies, which would hide a change to the shards."""
        for module in self._sharded:
            module.reshard()

    def matches(self) -> bool:
        return self._take() == self._taken
