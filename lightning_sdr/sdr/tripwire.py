"""Notices when somebody else writes to weights that hold a draw."""

import math
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from lightning_sdr.sdr.aliases import is_dense

_SAMPLE = 16
_version = attrgetter("_version")


def _sample(tensor: Tensor) -> Tensor:
    """View a few evenly spread elements."""
    tensor = tensor.detach()
    if not is_dense(tensor):
        return tensor[(0,) * tensor.dim()].view(1)
    step = (tensor.numel() // _SAMPLE) | 1  # Odd, so that it does not keep to one column.
    return tensor.as_strided([min(_SAMPLE, (tensor.numel() - 1) // step + 1)], [step])


def norms(tensors: Sequence[Tensor]) -> Tensor:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=wide))


def _same(left: Tensor, right: Tensor, rtol: float = 0, atol: float = 0) -> bool:
    return torch.allclose(left, right, rtol, atol, equal_nan=True)


class Tripwire:
    """Watches parameters, by their positions, from `arm` on.

    Version counters and storages cost nothing, but miss writes through `.data`. A sample of the
    values catches those that touch most weights, and a thorough check's norms the others.

    Args:
        has_values: Whether the parameters' values can be looked at. Sharded ones' cannot.
    """

    def __init__(self, parameters: list[Tensor], has_values: bool) -> None:
        self._parameters = parameters
        self._has_values = has_values
        self._stamps = self._take_stamps()
        self._armed = self._sampled = False
        self._norms: dict[int, Tensor] = {}
        if has_values:
            self._live = list(map(_sample, parameters))
            self._viewed = [storage for _, storage in self._stamps]
            sizes = list(map(len, self._live))
            self._flat_then, self._flat_now = parameters[0].new_zeros(2, sum(sizes)).unbind()
            self._then, self._now = (
                list(self._flat_then.split(sizes)),
                list(self._flat_now.split(sizes)),
            )

    def _take_stamps(self) -> list[tuple[int, object]]:
        storages = map(Tensor.untyped_storage, self._parameters)
        return list(zip(map(_version, self._parameters), storages, strict=True))

    def _copy_samples(self, into: list[Tensor], positions: Sequence[int]) -> None:
        torch._foreach_copy_([into[at] for at in positions], [self._live[at] for at in positions])

    def _follow_storages(self, stamps: list[tuple[int, object]]) -> None:
        for at, (_, storage) in enumerate(stamps):
            if storage is not self._viewed[at]:
                self._viewed[at], self._live[at] = storage, _sample(self._parameters[at])

    def disarm(self) -> None:
        """Our own writes come next, and a rule that fails among them is nobody else's write."""
        self._armed = False

    def arm(self, positions: Sequence[int], *, sample: bool, thorough: bool) -> None:
        stamps = self._take_stamps()
        for at in positions:
            self._stamps[at] = stamps[at]
        self._sampled = self._has_values and (sample or thorough)
        if self._sampled:
            self._follow_storages(stamps)
            self._copy_samples(self._then, positions)
        if self._sampled and thorough:
            measured = norms([self._parameters[at] for at in positions])
            self._norms.update(zip(positions, measured, strict=True))
        else:
            self._norms = {}
        self._armed = True

    def accept_versions(self) -> None:
        self._stamps = self._take_stamps()

    def touched(self, positions: Sequence[int]) -> list[int]:
        """Return those that were written to, even if only to move them and put them back."""
        if not self._armed:
            return []
        stamps = self._take_stamps()
        found = set()
        if stamps != self._stamps:
            found = {at for at in positions if stamps[at] != self._stamps[at]}
        if self._sampled:
            if found:
                self._follow_storages(stamps)
            self._flat_now.copy_(self._flat_then)
            self._copy_samples(self._now, positions)
            if not torch.equal(self._flat_now, self._flat_then):
                found.update(at for at in positions if not _same(self._now[at], self._then[at]))
        if measured := [at for at in positions if at in self._norms]:
            now = norms([self._parameters[at] for at in measured])
            then = torch.stack([self._norms[at] for at in measured])
            alike = torch.isclose(now, then, 0, 0, equal_nan=True).tolist()
            found.update(at for at, same in zip(measured, alike, strict=True) if not same)
        return sorted(found)

    def is_back(self, at: int) -> bool:
        """Whether a touched parameter is known to hold its draw again, up to rounding."""
        parameter = self._parameters[at]
        one_way = parameter._version == self._stamps[at][0] + 1
        if at not in self._norms or (one_way and not self._has_norm(at, 0, 0)):
            return False
        slack = 4 * torch.finfo(parameter.dtype).eps
        return _same(_sample(parameter), self._then[at], slack, slack) and self._has_norm(
            at, 1e-5 + slack / math.sqrt(parameter.numel()), slack
        )

    def _has_norm(self, at: int, rtol: float, atol: float) -> bool:
        return _same(norms([self._parameters[at]])[0], self._norms[at], rtol, atol)

    def holding_draw(self, positions: Sequence[int]) -> list[int]:
        """Return those whose sample and norm are exactly the draw's. Needs a thorough `arm`."""
        if not (measured := [at for at in positions if at in self._norms]):
            return []
        self._follow_storages(self._take_stamps())
        self._copy_samples(self._now, measured)
        distances = torch._foreach_norm(torch._foreach_sub(self._now, self._then), 1)
        near = (torch.stack(distances).nan_to_num() == 0).tolist()
        return [at for at in measured if near[at] and self._has_norm(at, 0, 0)]
