"""Parameters that are treated alike, so that keeping, drawing and restoring need few calls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_sdr._errors import RefusalError
from lightning_sdr.noise import shards
from lightning_sdr.noise.aliases import is_plain
from lightning_sdr.noise.rules.base import NoiseRule, seeded_for_all_processes
from lightning_sdr.noise.selection import Slot
from lightning_sdr.noise.streams import is_readable
from lightning_sdr.noise.tripwire import Tripwire, norms
from lightning_sdr.noise.weights import MASK_SIZE, Weights


class Kind(NamedTuple):
    """What the parameters of one bank share.

    Attributes:
        groups: The processes over which FSDP2 splits them.
        gathered: The rule needs more than this process's part.
        wrapped: They are of a tensor subclass that keeps its values elsewhere.
    """

    rule: int
    device: torch.device
    dtype: torch.dtype
    groups: tuple[ProcessGroup, ...]
    gathered: bool
    wrapped: bool

    @classmethod
    def of(cls, slot: Slot, rule: NoiseRule) -> "Kind":
        parameter = slot.parameter
        split = shards.split_axes(parameter)
        by_channel = split == {0} and slot.context.layout.input_axis > 0
        on_shards = rule.reach == "element" or (rule.reach == "channel" and by_channel)
        groups, wrapped = shards.shard_groups(parameter), not is_plain(shards.local(parameter))
        gathered = bool(split) and not on_shards
        return cls(id(rule), parameter.device, parameter.dtype, groups, gathered, wrapped)


class Bank:
    """Call its methods under `no_grad`. They take the parameters by their positions."""

    def __init__(self, kind: Kind, rule: NoiseRule, slots: list[Slot]) -> None:
        self.kind, self.rule, self.slots = kind, rule, slots
        self.parameters: list[Tensor] = [slot.parameter for slot in slots]
        self.everything = range(len(slots))
        self.held: set[int] = set()
        self.kept = [self._room_for_mean(slot) for slot in slots]
        self.has_values = not (kind.groups or kind.wrapped)
        wandering = {at for at, slot in enumerate(slots) if slot.wanders}
        self.tripwire = Tripwire(self.parameters, self.has_values, wandering)
        self._masked: set[int] = set()
        self._cached: dict[tuple[int, ...], Weights] = {}
        self._padding: dict[int, int] = {}
        for at, slot in enumerate(slots):
            self._prepare(at, slot)

    def _room_for_mean(self, slot: Slot) -> Tensor:
        weight = shards.local(slot.parameter).detach()
        if not self.kind.wrapped:
            return torch.empty_like(weight)
        try:
            kept = weight.clone()
            weight.copy_(kept)
            self._plain_copy(weight)
        except Exception as error:
            raise RefusalError(
                f"{slot.name!r} is of the tensor subclass {type(weight).__name__}, which cannot be "
                f"copied and restored ({error}); name it in exclude."
            ) from error
        return kept

    def _prepare(self, at: int, slot: Slot) -> None:
        """Make the rule's state, or bring it to the parameter's device and sharding."""
        parameter, context = slot.parameter, slot.context
        if slot.on_shards and not self.kind.groups:
            slot.started = slot.on_shards = False
        context.padding_row = slot.padding_row
        if not slot.started and self.rule.uses("initial_state"):
            whole = self._plain_copy(shards.gathered(parameter)) if self._staged else parameter
            with seeded_for_all_processes("state", whole, context):
                context.state = dict(self.rule.initial_state(whole.detach(), context))
        slot.started = True
        context.state = {key: value.to(parameter.device) for key, value in context.state.items()}
        if self.kind.groups and not self.kind.gathered and not slot.on_shards:
            context.state = {k: shards.shard_of(v, parameter) for k, v in context.state.items()}
            slot.on_shards = True
        if slot.padding_row is not None:
            row = slot.padding_row - shards.first_local_row(parameter)
            if 0 <= row < len(self.kept[at]):
                self._padding[at] = row
            if not self.kind.gathered:
                context.padding_row = self._padding.get(at)

    @property
    def _staged(self) -> bool:
        return self.kind.wrapped or bool(self.kind.groups)

    def _plain_copy(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    def _some(self, tensors: list[Tensor], positions: Sequence[int]) -> list[Tensor]:
        return tensors if positions is self.everything else [tensors[at] for at in positions]

    def _live(self, positions: Sequence[int]) -> list[Tensor]:
        parameters = self._some(self.parameters, positions)
        return list(map(shards.local, parameters)) if self.kind.groups else parameters

    def held_among(self, positions: Sequence[int]) -> Sequence[int]:
        return (
            positions
            if len(self.held) == len(self.slots)
            else sorted(self.held.intersection(positions))
        )

    def means(self, positions: Sequence[int]) -> list[Tensor]:
        pairs = zip(positions, self._live(positions), strict=True)
        return [self.kept[at] if at in self.held else weight for at, weight in pairs]

    def find_masks(self) -> None:
        """Note which parameters have entries such as -inf. This waits for the device."""
        if not self.kind.wrapped:
            sizes = norms(self.means(self.everything))
            large = (sizes < self._mask_size).logical_not().float()
            found = shards.sum_over(self.kind.groups, large).tolist()
            self._masked = {at for at, count in enumerate(found) if count}

    @property
    def _mask_size(self) -> float:
        return min(MASK_SIZE, torch.finfo(self.kind.dtype).max / 2)

    def opened(
        self, positions: Sequence[int], *, write: bool
    ) -> Iterator[tuple[Sequence[int], Weights]]:
        """Yield the weights as the rule needs them: plain, whole enough, and without masks.

        With `write`, the rule's changes reach the parameters; without, it sees μ even in a draw.
        """
        staged = self.kind.gathered or self.kind.wrapped
        odd = positions if staged else [at for at in positions if at in self._masked]
        direct = tuple(at for at in positions if at not in odd) if odd else tuple(positions)
        if self.kind.groups or (self.held and not write):
            # FSDP2 may replace a shard's memory, and a process may hold an empty shard.
            direct = tuple(at for at in direct if self.kept[at].numel())
            tensors = self._live(direct) if write else self.means(direct)
            weights = Weights(tensors, [self.slots[at].context for at in direct])
        elif not (weights := self._cached.get(direct)):  # type: ignore[assignment]
            weights = Weights(self._live(direct), [self.slots[at].context for at in direct])
            self._cached[direct] = weights
        if direct:
            yield direct, weights
        for at in odd:
            yield from self._through_copy(at, write=write)

    def _through_copy(self, at: int, *, write: bool) -> Iterator[tuple[Sequence[int], Weights]]:
        (part,) = self._live([at]) if write else self.means([at])
        source = self.as_rule_sees(part, at)
        copy = self._plain_copy(source)
        mask = (copy.abs() < self._mask_size).logical_not_()
        if copy.numel():
            yield [at], Weights([copy.masked_fill_(mask, 0)], [self.slots[at].context])
        if write:
            part.copy_(self.own_part(torch.where(mask, source, copy), at))

    def as_rule_sees(self, part: Tensor, at: int) -> Tensor:
        if not self.kind.gathered:
            return part
        return shards.gathered(shards.sharded_like(part, self.parameters[at]))

    def own_part(self, seen: Tensor, at: int) -> Tensor:
        return shards.shard_of(seen, self.parameters[at]) if self.kind.gathered else seen

    def keep(self, positions: Sequence[int]) -> None:
        # In this order, an interrupt between any two lines leaves μ within reach.
        self._copy(self._some(self.kept, positions), self._live(positions))
        self.tripwire.disarm()
        self.held.update(positions)

    def put_back(self, positions: Sequence[int]) -> None:
        self._copy(self._live(positions), self._some(self.kept, positions))
        self.held.difference_update(positions)

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        if self.kind.wrapped:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        elif targets:
            torch._foreach_copy_(targets, sources)

    def holds_mean(self, at: int) -> bool:
        """Whether somebody has already put μ back, as loading a `state_dict` does."""
        return not self.kind.wrapped and torch.equal(self._live([at])[0], self.kept[at])

    def spare_padding(self, positions: Sequence[int]) -> None:
        for at, row in self._padding.items():
            if at in positions and not self.kind.wrapped:
                self._live([at])[0][row] = self.kept[at][row]

    def arm(self, positions: Sequence[int], *, thorough: bool) -> None:
        self.tripwire.arm(positions, sample=is_readable(self.kept[0]), thorough=thorough)
