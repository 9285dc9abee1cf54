"""Parameters that are treated alike: their μ, their draw, and what others do to that draw.

This is the torch form, which works on any device. `kernels` has the same operations, fused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_sdr.noise import shards
from lightning_sdr.noise.checksums import Checksums, Sums
from lightning_sdr.noise.copies import holds_copy
from lightning_sdr.noise.memory import is_real
from lightning_sdr.noise.presenter import Kind, Presenter, plain_copy
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.selection import Slot
from lightning_sdr.noise.weights import Weights, norms, wide


@dataclass(frozen=True)
class Draw:
    """The latest draw. `values` is a copy of it, where one is needed."""

    deployed: bool
    sums: Sums
    values: list[Tensor] | None


def _same(left: Tensor, right: Tensor) -> bool:
    return torch.allclose(left, right, 0, 0, equal_nan=True)


class Bank:
    """Call its methods under `no_grad`.

    Attributes:
        kept: μ, while a draw is `held` in the parameters.
    """

    def __init__(self, kind: Kind, rule: NoiseRule, slots: list[Slot]) -> None:
        self.kind, self.rule, self.slots = kind, rule, slots
        self.parameters: list[Tensor] = [slot.parameter for slot in slots]
        self.presenter = Presenter(kind, rule, slots)
        self.kept = self.presenter.kept
        self.held = False
        self._draw: Draw | None = None
        self._absorbed: set[int] = set()
        self._addresses: list[int] | None = None

    def live(self) -> Weights:
        """Return the parameters, or this process's shards, wherever they now are in memory."""
        parts = self.parameters
        parts = list(map(shards.local, parts)) if self.kind.shared_by else parts
        movable = not self.kind.wrapped and is_real(self.kept[0])
        addresses = list(map(Tensor.data_ptr, parts)) if movable else []
        if addresses != self._addresses:
            self._live = self.presenter.weights([part.detach() for part in parts])
            self._checksums, self._addresses = Checksums(self._live), addresses
            kinds = {(part.device, part.dtype) for part in parts}
            self._as_kept = not self.kind.wrapped and kinds == {(self.kind.device, self.kind.dtype)}
        return self._live

    def means(self) -> Weights:
        return self.presenter.weights(self.kept) if self.held else self.live()

    def _plain(self) -> tuple[list[Tensor], Checksums]:
        """Return the live values as plain tensors like the kept ones, and their checksums."""
        tensors, kind = self.live().tensors, self.kind
        if self._as_kept:
            return tensors, self._checksums
        tensors = [plain_copy(tensor).to(kind.device, kind.dtype) for tensor in tensors]
        return tensors, Checksums(self.presenter.weights(tensors))

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        if self.kind.wrapped:
            targets[0].copy_(sources[0])
        else:
            torch._foreach_copy_(targets, sources)

    # The engine takes all of its banks through each stage in turn, as they may share memory.

    def keep(self) -> None:
        # In this order, an interrupt between any two lines leaves μ within reach.
        self._draw = None
        self._copy(self.kept, self.live().tensors)
        self.held = True

    def perturb(self, deployed: bool) -> None:
        self.presenter.perturb(self.live(), deployed)

    def seal(self, deployed: bool, remember: bool) -> None:
        """Note the draw. One that is not certain to come out the same again is copied."""
        tensors, checksums = self._plain()
        values = None
        if remember or self.kind.staged or self.kind.overlaps or not self.rule.batched:
            values = list(map(torch.empty_like, tensors))
            torch._foreach_copy_(values, tensors)
        # A checksum's tables would outweigh a lone tensor's copy.
        self._draw = Draw(deployed, [] if self.kind.staged else checksums.take(), values)

    def changed(self) -> list[int]:
        """Return the positions of the tensors that no longer hold the draw. This waits."""
        if not (draw := self._draw):
            return []
        tensors, checksums = self._plain()
        if self.kind.staged and draw.values:
            return [0] if is_real(tensors[0]) and not _same(tensors[0], draw.values[0]) else []
        return checksums.differing(draw.sums)

    def absorb(self) -> None:
        """Add to the kept μ whatever was added to the draw."""
        if not (self._draw and (changed := self.changed())):
            return
        draw, self._draw, written = self._draw, None, self._plain()[0]
        for at, drawn in zip(changed, self._drawn(draw, changed), strict=True):
            mean = plain_copy(self.kept[at])
            # If it is μ, somebody has put that back already, as loading a `state_dict` does.
            if not _same(written[at], mean):
                noise = (drawn.to(wide(mean.dtype)) - mean).nan_to_num_(0, 0, 0)
                moved = (written[at] - noise).to(mean.dtype)
                self.kept[at].copy_(torch.where(written[at] == drawn, mean, moved))
        self._draw = draw
        self._absorbed.update(changed)
        self.live().forget_memos()

    def take_absorbed(self) -> set[int]:
        """Return the positions whose draw was changed since this was last called."""
        absorbed, self._absorbed = self._absorbed, set()
        return absorbed

    def adopt(self, at: int) -> None:
        """Take values that were loaded into a draw for μ, unless they are the draw's own."""
        if self._draw and at in self.changed():
            written, (drawn,) = self._plain()[0][at], self._drawn(self._draw, [at])
            self.kept[at].copy_(torch.where(written == drawn, plain_copy(self.kept[at]), written))
            self.live().tensors[at].copy_(self.kept[at])

    def _drawn(self, draw: Draw, positions: Sequence[int]) -> list[Tensor]:
        if draw.values is not None:
            return [draw.values[at] for at in positions]
        copies = [self.kept[at].clone() for at in positions]
        contexts = [self.slots[at].context for at in positions]
        self.presenter.perturb(Weights(copies, contexts, again=True), draw.deployed)
        return copies

    def put_back(self) -> None:
        draw, self._draw = self._draw, None
        self._copy(self.live().tensors, self.kept)
        self.held, self._draw = False, draw

    def bookmark(self) -> Callable[[], None] | None:
        """Return what brings back a draw that cannot be made again, with any change to it."""
        if not self._draw or (self.rule.batched and not self.changed()):
            return None
        draw = replace(self._draw, values=self._drawn(self._draw, range(len(self.slots))))
        mean, written = ([t.clone() for t in some] for some in (self.kept, self._plain()[0]))

        def go_back() -> None:
            self._draw = None
            self._copy(self.kept, mean)
            self.held = True
            self._copy(self.live().tensors, written)
            self._draw = draw

        return go_back

    def holds_mean(self) -> bool:
        return all(map(_same, self._plain()[0], map(plain_copy, self.kept)))

    def undo_copies(self, may_wait: bool) -> list[str]:
        """Put μ where the spent draw was written back, and name those parameters.

        Without a copy of the draw, only a whole tensor can be recognised, by its checksum.
        Only the fused form needs `may_wait`, as this one waits in every step anyway.
        """
        draw = self._draw
        if self.held or not draw or draw.deployed or not is_real(self.kept[0]):
            return []
        is_random = any(slot.context.is_random for slot in self.slots)
        if self.kind.wrapped or not is_random or self.rule.uses("deploy"):
            return []
        live, names = self.live(), []
        live = self.presenter.weights(live.tensors) if self.kind.staged else live
        if draw.values is None:
            suspects = self._checksums.same(draw.sums)
        else:
            suspects = [*range(len(self.slots))] if holds_copy(live, draw.values, self.kept) else []
        copied = [
            (live.tensors[at], (draw.values or live.tensors)[at], self.kept[at], live.contexts[at])
            for at in suspects
            if not torch.equal(live.tensors[at], self.kept[at])
        ]
        for weight, drawn, mean, context in copied:
            if context.is_random and holds_copy(Weights([weight], [context]), [drawn], [mean]):
                names.append(context.name)
        for weight, drawn, mean, _ in copied if names else ():
            weight.copy_(torch.where(weight == drawn, mean, weight))
        return names

    def forget_draw(self) -> None:
        self._draw = None

    def gradients(self) -> list[Tensor | None]:
        gradients = [parameter.grad for parameter in self.parameters]
        return [None if g is None else shards.local(g) for g in gradients]

    def overflow(self) -> Tensor | None:
        """Return a number that is finite if all gradients are, or None if there are none."""
        present = [gradient.to_dense() for gradient in self.gradients() if gradient is not None]
        return shards.sum_over(self.kind.shared_by, norms(present).sum()) if present else None

    def update(self, scale: float | Tensor, overflow: Tensor) -> None:
        if not is_real(overflow) or overflow.isfinite():
            self.presenter.update(self.means(), self.gradients(), scale)

    def correct_gradients(self) -> None:
        self.presenter.correct_gradients(self.means(), self.gradients())

    def after_step(self) -> None:
        self.presenter.after_step(self.live())
