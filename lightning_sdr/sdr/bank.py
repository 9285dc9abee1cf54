"""Flat σ and kept μ for parameters that are treated alike, so that a step needs few calls."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_sdr.sdr import shards
from lightning_sdr.sdr.distributions import Fill
from lightning_sdr.sdr.selection import Slot


class Kind(NamedTuple):
    """What the parameters of one bank share."""

    device: torch.device
    dtype: torch.dtype
    early: bool
    sustained: bool
    optimizers: tuple[int, ...]
    groups: tuple[ProcessGroup, ...]


class _Chunk(NamedTuple):
    weights: list[Tensor]
    sigmas: list[Tensor]
    epsilons: list[Tensor]
    flat_epsilon: Tensor


def _views(flat: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    """Cut `flat` into tensors laid out like `likes`: foreach kernels need equal strides."""
    sizes = [like.numel() for like in likes]
    parts = flat[: sum(sizes)].split(sizes)
    return [
        part.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
        for part, like in zip(parts, likes, strict=True)
    ]


def _pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    if tensor.numel() <= limit:
        yield tensor
        return
    rows = limit // (tensor.numel() // len(tensor))
    for piece in tensor.split(rows) if rows else tensor.unbind():
        yield from _pieces(piece, limit)


def _chunks(weights: list[Tensor], sigmas: list[Tensor], scratch: Tensor) -> list[_Chunk]:
    limit = len(scratch)
    packs: list[tuple[list[Tensor], list[Tensor]]] = []
    sizes: list[int] = []
    for weight, sigma in zip(weights, sigmas, strict=True):
        for piece, spread in zip(_pieces(weight, limit), _pieces(sigma, limit), strict=True):
            if not sizes or sizes[-1] + piece.numel() > limit:
                packs.append(([], []))
                sizes.append(0)
            packs[-1][0].append(piece)
            packs[-1][1].append(spread)
            sizes[-1] += piece.numel()
    return [
        _Chunk(pieces, spreads, _views(scratch, pieces), scratch[:size])
        for (pieces, spreads), size in zip(packs, sizes, strict=True)
    ]


class Bank:
    """Call its methods under `no_grad`. None of them waits for the device."""

    def __init__(self, kind: Kind, slots: list[Slot], scratch: Tensor) -> None:
        self.kind = kind
        self.slots = slots
        self.parameters: list[Tensor] = [slot.parameter for slot in slots]
        self.sizes = torch.tensor([p.numel() for p in self.parameters], device=kind.device)
        weights = [weight.detach() for weight in self._weights()]
        # A process may hold an empty shard, which reductions refuse.
        size = max(1, sum(weight.numel() for weight in weights))
        self.flat_sigma = torch.zeros(size, dtype=torch.float32, device=kind.device)
        self.sigmas = _views(self.flat_sigma, weights)
        # Holds μ during a draw, and |g| during an update.
        self._flat_kept = torch.zeros(size, dtype=kind.dtype, device=kind.device)
        self.kept = _views(self._flat_kept, weights)
        self._scratch = scratch
        self._chunks = _chunks(weights, self.sigmas, scratch)
        self._padding = [
            sigma[row]
            for slot, sigma in zip(slots, self.sigmas, strict=True)
            if slot.padding_row is not None
            and 0 <= (row := slot.padding_row - shards.first_local_row(slot.parameter)) < len(sigma)
        ]
        self.held = False
        self._stamps: list[object] = []

    def _weights(self) -> list[Tensor]:
        return list(map(shards.local, self.parameters)) if self.kind.groups else self.parameters

    def _take_stamps(self) -> list[object]:
        versions = map(attrgetter("_version"), self.parameters)
        return list(zip(versions, map(Tensor.untyped_storage, self.parameters), strict=True))

    def draw(self, fill: Fill, generator: torch.Generator) -> None:
        # In this order, an interrupt between any two lines leaves μ within reach.
        torch._foreach_copy_(self.kept, self._weights())
        self._stamps = []
        self.held = True
        for chunk in self._chunks:
            fill(chunk.flat_epsilon, generator)
            torch._foreach_addcmul_(chunk.weights, chunk.sigmas, chunk.epsilons)
        self._stamps = self._take_stamps()

    def restore(self) -> list[str]:
        """Put μ back. Return the names of parameters whose changes since the draw that erases."""
        if not self.held:
            return []
        stamps = self._take_stamps()
        torch._foreach_copy_(self._weights(), self.kept)
        self.held = False
        if stamps == self._stamps:
            return []
        compared = zip(self.slots, stamps, self._stamps, strict=False)
        return [slot.name for slot, now, then in compared if now != then]

    def stage_gradients(self) -> Tensor | None:
        """Gather |g|, where a missing one is 0. Return whether it overflowed, or None if no g."""
        gradients = list(map(attrgetter("grad"), self.parameters))
        layouts = set(map(getattr, gradients, ["layout"] * len(gradients), [None] * len(gradients)))
        if layouts == {torch.strided} and not self.kind.groups:
            torch._foreach_copy_(self.kept, gradients)
        else:
            self._flat_kept.zero_()
            if layouts == {None}:
                return None
            for kept, gradient in zip(self.kept, gradients, strict=True):
                if gradient is not None:
                    kept.add_(shards.local(gradient))
        overflowed = self._flat_kept.abs_().amax().float().isfinite().logical_not()
        return shards.sum_over(self.kind.groups, overflowed.float())

    def follow_gradients(self, beta: Tensor, zeta: Tensor) -> None:
        """σ ← ζ·(σ + β·|g|), from the staged gradients."""
        limit = len(self._scratch)
        parts = zip(self.flat_sigma.split(limit), self._flat_kept.split(limit), strict=True)
        for sigma, magnitude in parts:
            growth = self._scratch[: len(sigma)].copy_(magnitude)
            sigma.add_(growth.nan_to_num_(0.0, 0.0).mul_(beta)).mul_(zeta)
        self.silence_padding()

    def squared_means(self) -> Tensor:
        """Return Σμ² of each whole parameter."""
        means = self.kept if self.held else self._weights()
        wide = torch.promote_types(self.kind.dtype, torch.float32)
        norms = torch.stack(torch._foreach_norm(means, 2, dtype=wide))
        return shards.sum_over(self.kind.groups, norms.float().square())

    def sustained_levels(self, ratio: float) -> tuple[Tensor, ...]:
        """Return `ratio` times each parameter's rms μ."""
        return (self.squared_means() / self.sizes).sqrt_().mul_(ratio).unbind()

    def follow_means(self, ratio: float) -> None:
        torch._foreach_copy_(self.sigmas, self.sustained_levels(ratio))
        self.silence_padding()

    def silence_padding(self) -> None:
        if self._padding:
            torch._foreach_zero_(self._padding)
