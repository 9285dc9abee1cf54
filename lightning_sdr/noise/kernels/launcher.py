"""The launches for one bank. Only the methods that say so wait for the device."""

from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from lightning_sdr._seeding import derive_seed
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.distributions import quantiles_on
from lightning_sdr.noise.kernels import draws, groups, tensors
from lightning_sdr.noise.kernels.geometry import Geometry, UnfitError, geometry_of
from lightning_sdr.noise.kernels.recipes import Recipe
from lightning_sdr.noise.kernels.tables import BLOCK, Tables, addresses_of, upload
from lightning_sdr.noise.rules.absolute import AbsoluteNoise
from lightning_sdr.noise.rules.analog import AnalogNoise
from lightning_sdr.noise.rules.delta import DeltaRule
from lightning_sdr.noise.rules.noise_ratio import NoiseRatio
from lightning_sdr.noise.rules.relative import RelativeNoise
from lightning_sdr.noise.rules.rounding import Rounding

_KINDS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# Unfused arithmetic is the same in every kernel, and in the torch form.
_OPTIONS = {"enable_fp_fusion": False, "num_warps": 8}
# A draw's rare branches must not cost a multiprocessor its fourth program. AMD has no such option.
_DRAW_OPTIONS = _OPTIONS | ({} if torch.version.hip else {"maxnreg": 64})
# Triton compiles for 32 or 64 bits by an integer's value, so all of these take 64.
NO_TICKET = 2**32
_tickets = count(NO_TICKET + 1)


class Order(NamedTuple):
    """All that it takes to make one draw again."""

    sigmas: Tensor
    quantiles: Tensor
    seed: int
    ticket: int
    strength: float
    keeps_alive: Sequence[Tensor | None]


@cache
def _bell(device: torch.device) -> Tensor:
    """A word of the host's that kernels write, and so it is read without a wait and never freed."""
    return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


class Launcher:
    """Tensors are given as tables of their addresses, and lie in memory as the kept ones do."""

    def __init__(self, bank: Bank, recipe: Recipe) -> None:
        self._rule, self._recipe, self._kept = bank.rule, recipe, bank.kept
        self._contexts = contexts = [slot.context for slot in bank.slots]
        self._clock, self._kind = contexts[0].clock, _KINDS[recipe.dtype]
        self._device = device = bank.kind.device
        group_size = getattr(bank.rule, "group_size", None)
        found = [
            geometry_of(tensor, context.layout, recipe, group_size)
            for tensor, context in zip(bank.kept, contexts, strict=True)
        ]
        self.tables = tables = Tables(recipe, bank.kept, contexts, cast(list[Geometry], found))
        self._seals = torch.zeros(len(tables.blocks), 2, dtype=torch.int64, device=device)
        self._parts = torch.empty(len(tables.parts), 2, dtype=torch.float32, device=device)
        self._copied = torch.zeros(len(contexts), dtype=torch.int32, device=device)
        self.absorbed = torch.zeros_like(self._copied)
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._bell = _bell(device).numpy()
        self._heard = int(self._bell[0])
        self._sigma_addresses: list[int] = []

    def _launch(self, kernel: Any, owners: Tensor, *arguments: object, programs: int = -1) -> None:
        is_draw = kernel is draws.keep_and_draw or kernel is draws.restore
        options = _DRAW_OPTIONS if is_draw else _OPTIONS
        # Masks make infinities, of which the interpreter's NumPy would warn.
        with np.errstate(all="ignore"):
            kernel[(owners.numel() if programs < 0 else programs,)](
                self.tables.rows, owners, *arguments, self._kind, **options
            )

    def table_of(self, some: Sequence[Tensor | None]) -> Tensor:
        return upload(addresses_of(some), self._device)

    def _sigmas(self) -> tuple[Tensor, list[Tensor | None]]:
        """Return the table of the σ, which users hold too, and so may have rebound."""
        if self._recipe.updates or not self._sigma_addresses:
            own = [context.state.get("sigma") for context in self._contexts]
            if (addresses := addresses_of(own)) != self._sigma_addresses:
                for sigma, like in zip(own, self._kept, strict=True):
                    if sigma is not None and not _is_sigma_of(sigma, like):
                        raise UnfitError
                alive = [None if sigma is None else sigma.detach() for sigma in own]
                self._sigma_table, self._sigma_addresses = (self.table_of(own), alive), addresses
        return self._sigma_table

    def _strength(self) -> float:
        rule = self._rule
        if isinstance(rule, Rounding):
            return float(2 ** (rule.bits_at(self._clock) - 1))
        if isinstance(rule, RelativeNoise | NoiseRatio):
            return rule.ratio_at(self._clock)
        if isinstance(rule, AnalogNoise):
            return rule.ratio
        return rule._sigma if isinstance(rule, AbsoluteNoise) else 0.0

    def order(self) -> Order:
        """Fix the draw that the clock names."""
        (sigmas, alive), law = self._sigmas(), getattr(self._rule, "distribution", None)
        quantiles = quantiles_on(law, self._device) if law else self._one
        seed, strength = derive_seed(self._clock.draw), float(self._strength())
        return Order(sigmas, quantiles, seed, next(_tickets), strength, alive)

    def _draw_arguments(self, weights: Tensor, order: Order) -> tuple[object, ...]:
        tables = self.tables
        lasting = tables.kept, order.sigmas, tables.figures, self._seals, tables.keys
        return weights, *lasting, order.quantiles, order.seed, order.ticket, order.strength

    def _measure(self, weights: Tensor, figure: str, clip: float = 0.0) -> None:
        tables = self.tables
        options = figure, _KINDS[tables.figure_dtype], self._recipe.span
        self._launch(groups.measure, tables.tiles, weights, tables.figures, clip, *options)

    def keep_and_draw(self, weights: Tensor, order: Order, suspect: int = NO_TICKET) -> None:
        recipe, tables = self._recipe, self.tables
        if recipe.by_group:
            self._measure(weights, recipe.draw)
        elif recipe.by_tensor:
            self._launch(tensors.sum_parts, tables.parts, weights, self._parts)
        arguments = *self._draw_arguments(weights, order), self._parts
        report = suspect, self._copied, _bell(self._device)
        self._launch(draws.keep_and_draw, tables.blocks, *arguments, *report, recipe.draw)

    def restore(self, weights: Tensor, order: Order, *, again: bool = False) -> None:
        arguments = *self._draw_arguments(weights, order), int(again), self.absorbed
        self._launch(draws.restore, self.tables.blocks, *arguments, self._recipe.draw)

    def changed(self, weights: Tensor, order: Order) -> list[int]:
        """Return the positions of the tensors that do not hold that draw. This waits."""
        flags = torch.zeros_like(self._copied)
        arguments = weights, self._seals, order.ticket, flags
        self._launch(draws.find_changes, self.tables.blocks, *arguments)
        return [at for at, flag in enumerate(flags.tolist()) if flag]

    def copied(self, may_wait: bool) -> list[int]:
        """Return the positions in which a draw found its suspect. It waits only if there may be."""
        if may_wait and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        if (rung := int(self._bell[0])) == self._heard:
            return []
        self._heard, flags = rung, self._copied.tolist()
        self._copied.zero_()
        return [at for at, flag in enumerate(flags) if flag]

    def missed(self, order: Order) -> dict[int, Tensor]:
        """Return, by position, the weights that the draw did not reach. No kernel; it waits."""
        unsealed, found = self._seals[:, 1] != order.ticket, {}
        for at, like in enumerate(self._kept if unsealed.any() else ()):
            own = unsealed[self.tables.first_blocks[at] :][: -(-like.numel() // BLOCK)]
            found[at] = own.repeat_interleave(BLOCK).as_strided(like.shape, like.stride())
        return found

    def inspect(self, means: Tensor, gradients: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        """Return the gradients' table, and a number that is finite if they all are."""
        # The number begins as a 0 in the table, which spares a launch.
        both = upload([0, 0, *addresses_of(gradients)], self._device)
        table, overflow = both[2:], both.view(torch.float32)[0]
        arguments = means, self._sigmas()[0], table, self._parts, overflow, self._max_ratio()
        self._launch(tensors.inspect_gradients, self.tables.parts, *arguments)
        return table, overflow

    def _max_ratio(self) -> float:
        return float(cast(DeltaRule, self._rule).ceiling_at(self._clock) or 0)

    def update(self, gradients: Tensor, scale: float | Tensor, overflow: Tensor) -> None:
        """Call `inspect` first."""
        rule, tables, (table, own) = cast(DeltaRule, self._rule), self.tables, self._sigmas()
        if isinstance(scale, Tensor) and scale.device.type == self._device.type:
            gain = scale.to(self._device, torch.float32), float(rule.beta)
        else:
            gain = self._one, rule.beta / float(scale)
        zetas = [float(rule.zeta_at(self._clock, early)) for early in (False, True)]
        arguments = (
            table,
            gradients,
            self._parts,
            overflow.float(),
            *gain,
            *zetas,
            self._max_ratio(),
        )
        programs = tables.blocks_with_sigma
        self._launch(tensors.update_sigmas, tables.blocks, *arguments, programs=programs)
        torch.autograd.graph.increment_version([sigma for sigma in own if sigma is not None])

    def correct(self, means: Tensor, gradients: Sequence[Tensor | None]) -> None:
        options = self._strength(), self._recipe.draw, self._recipe.span
        table = self.table_of(gradients)
        self._launch(groups.correct_gradients, self.tables.tiles, means, table, *options)

    def clip(self, weights: Tensor, clip: float) -> None:
        """This overwrites the figures of the latest draw."""
        tables, per = self.tables, self._recipe.clip
        if per == "channel":
            self._measure(weights, "bound", clip)
        else:
            self._launch(tensors.sum_parts, tables.parts, weights, self._parts)
        arguments = weights, tables.figures, self._parts, clip, per
        self._launch(tensors.clip_weights, tables.blocks, *arguments)


def _is_sigma_of(sigma: Tensor, weight: Tensor) -> bool:
    alike = (sigma.shape, sigma.device) == (weight.shape, weight.device)
    return alike and sigma.dtype == torch.float32 and sigma.is_contiguous()
