"""Notices when somebody else writes to weights that hold a draw."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter

import torch
from torch import Tensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from lightning_sdr._versions import is_older
from lightning_sdr.noise.aliases import is_dense

_SAMPLE = 16
_TENSORS_A_TURN = 8
_version = attrgetter("_version")
_ONE_COUNTER_AT_A_TIME = is_older("torch", "2.7")


@contextmanager
def same_versions(parameters: tuple[Tensor, ...]) -> Iterator[None]:
    """Hide the writes in this context from autograd."""
    with ExitStack() as stack:
        for some in parameters if _ONE_COUNTER_AT_A_TIME else [parameters]:
            stack.enter_context(_unsafe_preserve_version_counter(some))
        yield


def sample_of(tensor: Tensor, size: int = _SAMPLE) -> Tensor:
    """View a few evenly spread elements."""
    count = tensor.numel()
    if not (tensor.is_contiguous() or is_dense(tensor)):
        return tensor[(0,) * tensor.dim()].view(1)
    step = (count // size) | 1  # Odd, so that it does not keep to one column.
    return tensor.as_strided([min(size, (count - 1) // step + 1)], [step])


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
        wandering: Those for which a move to new memory is no write.
    """

    def __init__(self, parameters: list[Tensor], has_values: bool, wandering: set[int]) -> None:
        self._wandering = wandering
        self._parameters = parameters
        self._has_values = has_values
        self._armed = False
        self._turn = 0
        self._versions: list[int] = []
        self._storages: list[object] = []
        self._samples: dict[int, Tensor] = {}
        self._norms: dict[int, Tensor] = {}

    def _stamps(self) -> tuple[list[int], list[object]]:
        parameters = self._parameters
        return list(map(_version, parameters)), list(map(Tensor.untyped_storage, parameters))

    def disarm(self) -> None:
        """Our own writes come next, and a rule that fails among them is nobody else's write."""
        self._armed = False

    def arm(self, positions: Sequence[int], *, sample: bool, thorough: bool) -> None:
        self.accept_versions()
        self._armed = True
        if len(positions) == len(self._parameters) or not thorough:
            self._samples, self._norms = {}, {}
        if not (self._has_values and (sample or thorough)):
            return
        if thorough:
            measured = norms([self._parameters[at] for at in positions])
            self._norms.update(zip(positions, measured, strict=True))
        else:  # A few tensors in turn, so that a model of many does not pay for each.
            self._turn += 1
            turns = math.ceil(len(positions) / _TENSORS_A_TURN)
            positions = positions[self._turn % turns :: turns]
        self._samples.update((at, sample_of(self._parameters[at]).clone()) for at in positions)

    def accept_versions(self) -> None:
        self._versions, self._storages = self._stamps()

    def _unchanged(self, positions: Sequence[int]) -> list[int]:
        """Return those whose sample, and norm if it was taken, are exactly the draw's."""
        if not positions:
            return []
        now = [sample_of(self._parameters[at]) for at in positions]
        then = [self._samples[at] for at in positions]
        owners = [at for at, part in zip(positions, then, strict=True) for _ in range(len(part))]
        if measured := [at for at in positions if at in self._norms]:
            now.append(norms([self._parameters[at] for at in measured]))
            then.append(torch.stack([self._norms[at] for at in measured]))
        same = torch.isclose(torch.cat(now), torch.cat(then), 0, 0, equal_nan=True).tolist()
        changed = {at for at, alike in zip(owners + measured, same, strict=True) if not alike}
        return [at for at in positions if at not in changed]

    def touched(self, positions: Sequence[int]) -> list[int]:
        """Return those that were written to, even if only to move them and put them back."""
        if not self._armed:
            return []
        sampled = [at for at in positions if at in self._samples]
        found = set(sampled).difference(self._unchanged(sampled))
        versions, storages = self._stamps()
        if versions != self._versions or storages != self._storages:
            moved = {at for at in positions if storages[at] is not self._storages[at]}
            written = {at for at in positions if versions[at] != self._versions[at]}
            found.update((moved | written) - (moved & self._wandering))
        return sorted(found)

    def is_back(self, at: int) -> bool:
        """Whether a touched parameter is known to hold its draw again, up to rounding."""
        parameter = self._parameters[at]
        one_way = parameter._version == self._versions[at] + 1
        if at not in self._norms or (one_way and not self._has_norm(at, 0, 0)):
            return False
        slack = 4 * torch.finfo(parameter.dtype).eps
        return _same(sample_of(parameter), self._samples[at], slack, slack) and self._has_norm(
            at, 1e-5 + slack / math.sqrt(parameter.numel()), slack
        )

    def _has_norm(self, at: int, rtol: float, atol: float) -> bool:
        return _same(norms([self._parameters[at]])[0], self._norms[at], rtol, atol)
