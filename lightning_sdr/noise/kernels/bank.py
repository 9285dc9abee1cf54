"""The launches for a bank of weights. Only the methods that say so wait for the device."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.graph import increment_version

from lightning_sdr._seeding import derive_seed
from lightning_sdr.noise.epsilon import quantiles_on
from lightning_sdr.noise.kernels import draws, groups, tensors
from lightning_sdr.noise.kernels.tables import Tables, addresses_of, upload
from lightning_sdr.noise.kernels.variants import Variant, strength_of
from lightning_sdr.noise.model.memory import is_plain
from lightning_sdr.noise.rules.analog import AnalogNoise
from lightning_sdr.noise.rules.delta import DeltaRule
from lightning_sdr.noise.weight import Weight

_KINDS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# Unfused arithmetic is the same in every kernel, and in the plain form.
_OPTIONS = {"enable_fp_fusion": False, "num_warps": 8}
# A draw's rare branches must not cost a multiprocessor its fourth program. AMD has no such option.
_DRAW_OPTIONS = _OPTIONS | ({} if torch.version.hip else {"maxnreg": 64})
_traits = attrgetter("device", "dtype", "shape")


def _lies_like(tensor: Tensor, like: Tensor) -> bool:
    """Whether the kernels can read one as the other. An axis of one element has any stride."""
    if not is_plain(tensor) or _traits(tensor) != _traits(like):
        return False
    strides = zip(like.shape, tensor.stride(), like.stride(), strict=True)
    return tensor.stride() == like.stride() or all(n < 2 or a == b for n, a, b in strides)


class FusedBank:
    """Weights of one device and dtype, which keep their μ and state where the plain form does.

    Attributes:
        is_fused: The kernels serve the present step. If not, each weight serves itself.
        held: A draw was launched, or was about to be, and has not been restored.
    """

    def __init__(self, variant: Variant, weights: list[Weight]) -> None:
        self.weights, self.ids = weights, frozenset(id(w.slot.parameter) for w in weights)
        self.is_trained, self.is_fused, self.held = weights[0].is_trained, True, False
        self._variant, self._tables = variant, Tables(variant, weights)
        self._rule, self._clock = weights[0].rule, weights[0].context.clock
        self._device = weights[0].mean.device
        self._parameters: list[Tensor] = [weight.slot.parameter for weight in weights]
        self._is_sharded = any(weight.is_dtensor for weight in weights)
        self._one = torch.ones((), dtype=torch.float32, device=self._device)
        self._addresses: list[int] = []
        self._draw_arguments: tuple[object, ...] = ()
        self.can_follow_weights()
        for weight in weights:
            weight.was_kept = True  # A bank is made for the draw that follows.

    def _launch(self, kernel: Any, owners: Tensor, *arguments: object, programs: int = -1) -> None:
        options = _DRAW_OPTIONS if kernel in (draws.keep_and_draw, draws.restore) else _OPTIONS
        launcher = kernel[(owners.numel() if programs < 0 else programs,)]
        # Masks make infinities, of which the interpreter's NumPy would warn.
        with torch.cuda.device(self._one.get_device()), np.errstate(all="ignore"):
            launcher(self._tables.rows, owners, *arguments, _KINDS[self._variant.dtype], **options)

    def can_follow_weights(self) -> bool:
        """Find the parameters' memory, and say whether it still lies as their kept μ does."""
        parts = list(map(Weight.live, self.weights)) if self._is_sharded else self._parameters
        if (addresses := list(map(Tensor.data_ptr, parts))) != self._addresses:
            if not all(
                _lies_like(part, w.mean) for part, w in zip(parts, self.weights, strict=True)
            ):
                return False
            # While these aliases keep the memory alive, no other tensor can have its address.
            self._live = [part.detach() for part in parts]
            self._live_table, self._addresses = upload(addresses, self._device), addresses
        return True

    def is_parted_by(self, optimizers: Collection[frozenset[int]]) -> bool:
        return not self.is_fused and any(self.ids & ids and self.ids - ids for ids in optimizers)

    def fuse(self) -> None:
        for weight in () if self.is_fused else self.weights:
            weight.drop_draw()
        self.is_fused = True

    def unfuse(self) -> None:
        """Let each weight go on by itself, with its own copy of a held draw. This waits."""
        if self.held and self._tables.records[:, 1].any():
            copies = [torch.empty_like(weight.mean) for weight in self.weights]
            self._restore(upload(addresses_of(copies), self._device), again=True)
            for weight, drawn in zip(self.weights, copies, strict=True):
                weight.drawn, weight.held = drawn, True
        self.is_fused = self.held = False
        self._tables.records.zero_()

    def _measure(self, figure: str, clip: float = 0.0) -> None:
        tables = self._tables
        options = figure, _KINDS[tables.figure_dtype], self._variant.span
        self._launch(groups.measure, tables.tiles, self._live_table, tables.figures, clip, *options)

    def _sum_parts(self) -> None:
        self._launch(tensors.sum_parts, self._tables.parts, self._live_table, self._tables.sums)

    def draw(self) -> bool:
        """Keep μ and draw, unless the parameters have been given memory that does not fit."""
        if not self.can_follow_weights():
            return False
        rule, tables, variant = self._rule, self._tables, self._variant
        law = getattr(rule, "distribution", None)
        self._draw_arguments = (
            *(tables.kept, tables.records, tables.sigmas, tables.squared_steps, tables.chosen),
            *(tables.figures, tables.keys, quantiles_on(law, self._device) if law else self._one),
            derive_seed(self._clock.draw),
            float(strength_of(rule, self._clock)),
            float(getattr(rule, "max_ratio", None) or 0),
        )
        if variant.by_group:
            self._measure(variant.draw)
        elif variant.by_tensor:
            self._sum_parts()
        increment_version(self._live)
        self.held = True
        arguments = self._live_table, *self._draw_arguments, tables.sums, variant.draw
        self._launch(draws.keep_and_draw, tables.blocks, *arguments)
        return True

    def _restore(self, target: Tensor, *, again: bool) -> None:
        arguments = *self._draw_arguments, int(again), self._tables.absorbed, self._variant.draw
        self._launch(draws.restore, self._tables.blocks, target, *arguments)

    def restore(self) -> None:
        self._restore(self._live_table, again=False)
        increment_version(self._live)
        self.held = False

    def changed(self) -> set[int]:
        """Return the positions of the weights that differ from the latest draw. This waits."""
        tables = self._tables
        arguments = self._live_table, tables.records, tables.changed
        self._launch(draws.find_changes, tables.blocks, *arguments)
        return set(tables.owner_of_block[tables.changed.cpu().numpy() != 0].tolist())

    def holding_spent_draw(self) -> list[Weight]:
        """Return the weights that equal the latest draw although it has ended. This waits."""
        if self.held or not self.can_follow_weights():
            return []
        changed = self.changed()
        return [weight for at, weight in enumerate(self.weights) if at not in changed]

    def report_absorbed(self) -> None:
        """Tell each weight if a write to a draw has moved its μ. This waits."""
        for weight, flag in zip(self.weights, self._tables.absorbed.tolist(), strict=True):
            weight.absorbed |= bool(flag)
        self._tables.absorbed.zero_()

    def _gradients(self) -> list[Tensor | None]:
        """Return the gradients, or copies of those that do not lie as their weights do."""
        found = []
        for weight in self.weights:
            gradient, like = weight.gradient(), weight.mean
            if gradient is not None and not _lies_like(gradient, like):
                gradient = torch.empty_like(like).copy_(gradient.to_dense())
            found.append(gradient)
        return found

    def gradient_size(self) -> Tensor | None:
        """As for one `Weight`. `update` must follow, as the gradients are kept until then."""
        self._inspected: Sequence[Tensor | None] = self._gradients()
        # The result is uploaded as a 0 before the addresses, which spares a launch to clear it.
        # It takes 16 bytes, so that they stay aligned.
        both = upload([0, 0, *addresses_of(self._inspected)], self._device)
        self._gradient_table, overflow = both[2:], both.view(torch.float32)[0]
        self._launch(tensors.inspect_gradients, self._tables.parts, self._gradient_table, overflow)
        return overflow if any(gradient is not None for gradient in self._inspected) else None

    def update(self, scale: float | Tensor, gradient_size: Tensor) -> None:
        rule, tables = cast(DeltaRule, self._rule), self._tables
        if isinstance(scale, Tensor) and scale.device.type == self._device.type:
            gain = scale.to(self._device, torch.float32), float(rule.beta)
        else:
            gain = self._one, rule.beta / float(scale)
        zetas = [float(rule.zeta_at(self._clock, early)) for early in (False, True)]
        overflow = gradient_size.to(self._device, torch.float32)
        arguments = tables.sigmas, tables.chosen, self._gradient_table, overflow, *gain, *zetas
        programs = tables.blocks_with_sigma
        self._launch(tensors.update_sigmas, tables.blocks, *arguments, programs=programs)
        self._inspected = ()

    def measure_step(self) -> None:
        tables, width = self._tables, self._tables.step_shares.shape[1]
        arguments = self._live_table, tables.kept, tables.whole_counts, tables.step_shares, width
        programs = tables.parts_with_sigma
        self._launch(tensors.measure_steps, tables.parts, *arguments, programs=programs)
        if width > 1:
            sums = tables.step_shares, tables.squared_steps, width
            self._launch(tensors.sum_steps, tables.parts, *sums, programs=len(self.weights))

    def correct_gradient(self) -> None:
        given = [
            g if g is None or not g.is_sparse else None for g in map(Weight.gradient, self.weights)
        ]
        fitted = self._gradients()
        table, variant = upload(addresses_of(fitted), self._device), self._variant
        options = float(strength_of(self._rule, self._clock)), variant.draw, variant.span
        self._launch(
            groups.correct_gradients, self._tables.tiles, self._live_table, table, *options
        )
        for gradient, result in zip(given, fitted, strict=True):
            if gradient is not None and result is not None and result is not gradient:
                gradient.copy_(result)
        increment_version([gradient for gradient in given if gradient is not None])

    def after_step(self) -> None:
        """Clip the weights."""
        tables, per = self._tables, self._variant.clip
        clip = float(cast(AnalogNoise, self._rule).clip or 0)
        self._measure("bound", clip) if per == "channel" else self._sum_parts()
        arguments = self._live_table, tables.figures, tables.sums, clip, per
        self._launch(tensors.clip_weights, tables.blocks, *arguments)
        increment_version(self._live)
