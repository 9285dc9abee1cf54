"""A bank whose operations are kernels. Whatever they cannot do, its base class does."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from typing_extensions import override

from lightning_sdr.noise.bank import Bank, Draw
from lightning_sdr.noise.checksums import Checksums
from lightning_sdr.noise.kernels.check import kernels_for
from lightning_sdr.noise.kernels.geometry import UnfitError
from lightning_sdr.noise.kernels.recipes import Recipe, recipe_of
from lightning_sdr.noise.memory import is_plain
from lightning_sdr.noise.presenter import Kind
from lightning_sdr.noise.rules.analog import AnalogNoise
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.noise.selection import Slot
from lightning_sdr.noise.weights import Weights

if TYPE_CHECKING:
    from lightning_sdr.noise.kernels.launcher import Launcher, Order

# How far the torch form's noise may lie from the kernels', whose sums have another order.
_NOISE_TOLERANCE = 1e-4
_gradient = attrgetter("grad")
_traits = attrgetter("device", "dtype", "shape")


def _lies_like(tensor: Tensor, like: Tensor) -> bool:
    """The stride of an axis of one element means nothing."""
    strides = zip(like.shape, tensor.stride(), like.stride(), strict=True)
    return all(n < 2 or ours == its for n, ours, its in strides)


def _holds_like(tensor: Tensor, like: Tensor) -> bool:
    return is_plain(tensor) and _traits(tensor) == _traits(like)


class FusedBank(Bank):
    """`_order` is the latest draw while that is the kernels', and None once the torch form's."""

    def __init__(self, kind: Kind, rule: NoiseRule, slots: list[Slot]) -> None:
        super().__init__(kind, rule, slots)
        self._recipe = cast(Recipe, recipe_of(rule, kind.dtype))
        self._kernels = kernels_for(self._recipe)
        self._order: Order | None = None
        self._suspect: Order | None = None
        self._tabled: tuple[Weights, Tensor] | None = None
        self._fitting: list[object] = []
        self._inspected: tuple[Tensor, list[Tensor | None]] | None = None
        self._has_drawn = False
        for slot in slots:
            slot.context.is_random = not self._recipe.rounds

    @cached_property
    def _launcher(self) -> "Launcher":
        from lightning_sdr.noise.kernels.launcher import Launcher

        return Launcher(self, self._recipe)

    def _launched(self, work: Callable[..., object], *arguments: object) -> bool:
        if self._kernels.usable(self.kind.device):
            with self._kernels.launching(self.kind.device), suppress(UnfitError):
                work(*arguments)
                return True
        return False

    def _weights(self) -> Tensor:
        """Return the table of the parameters, wherever they now are."""
        live = self.live()
        if self._tabled is None or self._tabled[0] is not live:
            pairs = zip(live.tensors, self.kept, strict=True)
            if not all(_holds_like(*pair) and _lies_like(*pair) for pair in pairs):
                raise UnfitError
            self._tabled = live, self._launcher.table_of(live.tensors)
        return self._tabled[1]

    def _means(self) -> Tensor:
        return self._launcher.tables.kept if self.held else self._weights()

    @override
    def keep(self) -> None:
        """The draw's own launch keeps μ. No other bank shares this one's memory."""
        self._draw = self._order = None

    @override
    def perturb(self, deployed: bool) -> None:
        suspect, self._suspect = self._suspect, None
        # What ships must first be recognised, which is the torch form's work.
        if deployed or not self._launched(self._keep_and_draw, suspect):
            if self.held:
                self._leave_to_torch()
                super().put_back()
            super().keep()
            super().perturb(deployed)

    def _keep_and_draw(self, suspect: "Order | None") -> None:
        weights, order = self._weights(), self._launcher.order()
        # An interrupt may come before the launch: `restore` leaves alone what it did not reach.
        self._order, self.held, self._has_drawn = order, True, True
        increment_version(self._live.tensors)
        self._launcher.keep_and_draw(weights, order, *([suspect.ticket] if suspect else []))

    @override
    def seal(self, deployed: bool, remember: bool) -> None:
        if self._order is None:
            super().seal(deployed, remember)
            return
        values = list(map(torch.empty_like, self.kept)) if remember else None
        if values:
            self._copy(values, self._live.tensors)
        self._draw = Draw(deployed, [], values)

    def _leave_to_torch(self) -> None:
        """Make the held draw the torch form's, with a copy of its values."""
        if not (self.held and (order := self._order)):
            return
        written, draw = self._plain()[0], self._draw
        for at, missed in self._launcher.missed(order).items():
            self.kept[at].copy_(torch.where(missed, written[at], self.kept[at]))
        if draw:
            values = draw.values or self._drawn_again(order, written)
            draw = Draw(False, Checksums(self.presenter.weights(values)).take(), values)
        self._draw, self._order = draw, None

    def _drawn_again(self, order: "Order", written: list[Tensor]) -> list[Tensor]:
        values, launcher = [mean.clone() for mean in self.kept], self._launcher
        if self._launched(lambda: launcher.restore(launcher.table_of(values), order, again=True)):
            return values
        self._copy(values, self.kept)
        self.presenter.perturb(self.presenter.weights(values), False)
        precision = torch.finfo(self.kind.dtype).eps
        for drawn, mean, now in zip(values, self.kept, written, strict=True):
            slack = (
                precision * drawn.float().abs() + _NOISE_TOLERANCE * (drawn.float() - mean).abs()
            )
            drawn.copy_(torch.where((now.float() - drawn).abs() <= slack, now, drawn))
        return values

    @override
    def changed(self) -> list[int]:
        if self._draw and (order := self._order):
            found: list[int] = []
            if self._launched(lambda: found.extend(self._launcher.changed(self._weights(), order))):
                return found
            if not self.held:
                return list(range(len(self.slots)))
            self._leave_to_torch()
        return super().changed()

    @override
    def absorb(self) -> None:
        """The kernel that puts μ back does this too."""
        if self._order is None:
            super().absorb()

    @override
    def take_absorbed(self) -> set[int]:
        flags = self._launcher.absorbed.tolist() if self._has_drawn else []
        if any(flags):
            self._launcher.absorbed.zero_()
        return super().take_absorbed() | {at for at, flag in enumerate(flags) if flag}

    @override
    def adopt(self, at: int) -> None:
        self._leave_to_torch()
        super().adopt(at)

    @override
    def put_back(self) -> None:
        if (order := self._order) is None:
            super().put_back()
        elif self._launched(lambda: self._launcher.restore(self._weights(), order)):
            increment_version(self._live.tensors)
            self.held = False
        else:
            self._leave_to_torch()
            try:
                super().absorb()
            finally:
                super().put_back()

    @override
    def bookmark(self) -> Callable[[], None] | None:
        if not self.changed():
            return None
        self._leave_to_torch()
        if (go_back := super().bookmark()) is None:
            return None

        def to_the_torch_forms_draw() -> None:
            self._draw = self._order = None
            go_back()

        return to_the_torch_forms_draw

    @override
    def undo_copies(self, may_wait: bool) -> list[str]:
        """Where it may not wait, the next draw looks for the copy, and a later call hears of it."""
        if self.held or self._recipe.rounds:
            return []
        self._suspect = self._order if self._draw and not may_wait else None
        reported = self._launcher.copied(may_wait) if self._has_drawn else []
        names = [self.slots[at].name for at in reported]
        if self._order is None or (may_wait and self._values_of_copies()):
            names += super().undo_copies(may_wait)
        return list(dict.fromkeys(names))

    def _values_of_copies(self) -> bool:
        """Give the spent draw its values where the weights hold them. Say whether it has any."""
        if (draw := self._draw) and not draw.values:
            live = self.live().tensors
            same = set(range(len(live))).difference(self.changed())
            if copies := {at for at in same if not torch.equal(live[at], self.kept[at])}:
                values = [live[at].clone() if at in copies else t for at, t in enumerate(self.kept)]
                self._draw = replace(draw, values=values)
        return bool(self._draw and self._draw.values)

    def _laid_out(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients, or copies of those that do not lie as their weights do."""
        traits: list[object] = [
            None if g is None or g.is_sparse else (type(g), g.dtype, g.shape, g.stride())
            for g in gradients
        ]
        if traits == self._fitting and None not in traits:
            return gradients
        fitted, pairs = [], zip(gradients, self.kept, traits, strict=True)
        for at, (gradient, like, trait) in enumerate(pairs):
            if gradient is not None and (trait is None or [trait] != self._fitting[at : at + 1]):
                if not _holds_like(dense := gradient.to_dense(), like):
                    raise UnfitError
                gradient = dense if _lies_like(dense, like) else torch.empty_like(like).copy_(dense)
            fitted.append(gradient)
        results = zip(fitted, gradients, traits, strict=True)
        self._fitting = [trait if ours is given else None for ours, given, trait in results]
        return fitted

    @override
    def gradients(self) -> list[Tensor | None]:
        return super().gradients() if self.kind.shared_by else list(map(_gradient, self.parameters))

    @override
    def overflow(self) -> Tensor | None:
        self._inspected, found = None, []

        def inspect() -> None:
            gradients = self._laid_out(given := self.gradients())
            table, overflow = self._launcher.inspect(self._means(), gradients)
            self._inspected = table, [] if gradients is given else gradients
            found.append(None if all(g is None for g in gradients) else overflow)

        # Shards need sums over all processes, which the torch form makes.
        return (
            found[0] if not self.kind.shared_by and self._launched(inspect) else super().overflow()
        )

    @override
    def update(self, scale: float | Tensor, overflow: Tensor) -> None:
        self._leave_to_torch()  # With another σ, the draw could not be made again.
        inspected, self._inspected = self._inspected, None
        if not (inspected and self._launched(self._launcher.update, inspected[0], scale, overflow)):
            super().update(scale, overflow)

    @override
    def correct_gradients(self) -> None:
        given = [None if g is None or g.is_sparse else g for g in self.gradients()]

        def correct() -> None:
            gradients = self._laid_out(given)
            self._launcher.correct(self._means(), gradients)
            for target, result in () if gradients is given else zip(given, gradients, strict=True):
                if target is not None and result is not None and result is not target:
                    target.copy_(result)
            increment_version([gradient for gradient in given if gradient is not None])

        if not (self._recipe.scale_gradient and self._launched(correct)):
            super().correct_gradients()

    @override
    def after_step(self) -> None:
        self._leave_to_torch()
        clip = cast(AnalogNoise, self.rule).clip if self._recipe.clip else None
        if clip and self._launched(lambda: self._launcher.clip(self._weights(), float(clip))):
            increment_version(self._live.tensors)
        else:
            super().after_step()
