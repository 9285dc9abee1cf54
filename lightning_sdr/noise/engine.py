"""Keeps μ, draws, and restores, for a whole model. It knows no rule and no trainer.

The contract with others who write to the weights: outside a draw the weights are theirs, and
whatever they add to a draw is added to μ.
"""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import reduce
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from lightning_sdr._errors import RefusalError
from lightning_sdr.noise import kernels
from lightning_sdr.noise.context import Clock
from lightning_sdr.noise.model import derived, shards
from lightning_sdr.noise.model.changes import ChangeDetector, sharded_modules
from lightning_sdr.noise.model.memory import Aliases, untracked
from lightning_sdr.noise.model.selection import Selection, Slot
from lightning_sdr.noise.weight import Weight
from lightning_sdr.noise.writers.state_dicts import StateDictHooks

if TYPE_CHECKING:
    from lightning_sdr.noise.kernels.bank import FusedBank

# The ids of some parameters. None is all of them.
Ids = Collection[int] | None
# Some parameters: in fused banks, and one by one.
Holders = tuple[list["FusedBank"], list[Weight]]


def parameter_ids(optimizer: Optimizer) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}


def _trained(holders: Holders) -> "list[FusedBank | Weight]":
    both: list[FusedBank | Weight] = [*holders[0], *holders[1]]
    return [holder for holder in both if holder.is_trained]


class Engine:
    """Takes the selected parameters through a draw: one at a time, or on CUDA in fused banks.

    Attributes:
        weights: Each perturbed parameter, whichever form serves it.
        banks: The groups of those that the kernels serve.
        is_deployed: The latest draw is of the weights that will ship.
        shared_by: The processes over which FSDP2 splits any weight.
    """

    def __init__(self, model: nn.Module, selection: Selection, seed: int) -> None:
        self.model, self.selection, self.rule = model, selection, selection.rule
        self.clock = Clock(seed)
        self.slots: list[Slot] | None = None
        self.is_deployed = False
        self._forget_weights()

    def _forget_weights(self) -> None:
        self.weights: list[Weight] = []
        self.banks: list[FusedBank] = []
        self._in_no_bank: list[Weight] | None = None  # Known from the first draw on.
        self._plain: dict[Weight, None] = {}  # Those that the plain form serves in this step.
        self._optimizers: set[frozenset[int]] = set()
        self.shared_by: tuple[ProcessGroup, ...] = ()
        self._neighbours: Mapping[int, set[int]] = {}
        self._changes: ChangeDetector | None = None
        self._hooked_modules: list[nn.Module] = []
        self.hooks = StateDictHooks(None, (), {})

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model has other memory, so its engine makes its buffers anew.
        copy = object.__new__(Engine)
        copy.__dict__.update(self.__dict__)
        copy._forget_weights()
        return copy.__dict__

    @property
    def held(self) -> bool:
        return any(map(attrgetter("held"), (*self.banks, *self._plain)))

    def release(self) -> None:
        """Leave μ in the model, and free everything but the rule's state."""
        self.restore()
        self._forget_weights()

    def reset(self) -> None:
        """Release the model, and drop the rule's state and the clock."""
        self.release()
        self.slots, self.clock = None, Clock(self.clock.seed)

    def select(self) -> list[Slot]:
        """Match the globs against the model as it is now."""
        self.release()
        for module in sharded_modules(self.model):
            module.reshard()
        self.slots = self.selection.apply(self.model, self.clock, self.slots)
        self.rule.check([slot.context for slot in self.active_slots()])
        return self.slots

    def active_slots(self) -> list[Slot]:
        return list(filter(self.selection.is_active, self.slots or ()))

    def refresh(self) -> list[Slot]:
        """Make the weights anew if the model has changed since they were made."""
        if not self.held and (self._changes is None or self._changes.has_changed()):
            slots, active = self.select(), self.active_slots()
            aliases = Aliases(self.model, (slot.parameter for slot in active))
            with untracked():
                own = [slot for slot in active if id(slot.parameter) not in aliases.hosts]
                self.weights = [Weight(slot, self.rule) for slot in own]
            self._plain = dict.fromkeys(self.weights)
            self.shared_by = tuple({g: None for w in self.weights for g in w.shared_by})
            self._neighbours = aliases.neighbours
            self.hooks = StateDictHooks(self.model, self.weights, aliases.hosts)
            self._hooked_modules = derived.hooked_modules(self.model)
            self._changes = ChangeDetector(self.model, slots)
        return self.slots or []

    def reached(self, ids: Ids) -> Holders:
        """Return those parameters, and any that share their memory."""
        banks, weights = [bank for bank in self.banks if bank.is_fused], list(self._plain)
        if ids is None:
            return banks, weights
        reached = frozenset(ids).union(*(near for i, near in self._neighbours.items() if i in ids))
        for bank in banks:
            if not (bank.ids <= reached or bank.ids.isdisjoint(reached)):
                # An optimiser steps a part of this bank. The next draw makes that its own bank.
                self._optimizers.add(reached)
                self.unfuse(bank)
                return self.reached(ids)
        reached_weights = [weight for weight in weights if id(weight.slot.parameter) in reached]
        return [bank for bank in banks if bank.ids <= reached], reached_weights

    def perturbs_any(self, ids: Collection[int]) -> bool:
        return any(id(weight.slot.parameter) in ids for weight in self.weights)

    @untracked()
    def unfuse(self, bank: "FusedBank") -> None:
        """Hand the rest of this step to the plain form, with a copy of any draw that is held."""
        if bank.is_fused:
            self._plain |= dict.fromkeys(bank.weights)
            bank.unfuse()

    def draw(self, *key: int | str) -> None:
        """Perturb the weights. A parameter's draw depends on the seed, the rank and `key` alone."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RefusalError(
                "A draw cannot be captured in a CUDA graph, which would replay the same noise; "
                "capture forward and backward alone, and replay them inside the draw."
            )
        self.refresh()
        if self._in_no_bank is None or any(b.is_parted_by(self._optimizers) for b in self.banks):
            self._in_no_bank = self._make_banks()
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.clock.draw = "/".join(map(str, (self.clock.seed, rank, *key)))
        self.is_deployed = False
        for bank in self.banks:
            bank.fuse()
        self._plain = dict.fromkeys(self._in_no_bank)
        self.hold(*self.reached(None))

    def _make_banks(self) -> list[Weight]:
        """Return the weights that are left over."""
        for slot in self.active_slots() if self.rule.uses("deploy") else ():
            slot.was_rounded = True
        for bank in self.banks:
            bank.report_absorbed()
        apart = [w for w in self.weights if id(w.slot.parameter) not in self._neighbours]
        self.banks = kernels.fused_banks(apart, self._optimizers)
        fused = {weight for bank in self.banks for weight in bank.weights}
        return [weight for weight in self.weights if weight not in fused]

    def deploy(self, *, in_state_dict: bool = False) -> None:
        """Hold the weights that will ship. A `state_dict` shows those only if asked to."""
        self.refresh()
        self.is_deployed = True
        for bank in self.banks:
            self.unfuse(bank)
        self.hold([], self.weights)
        if in_state_dict:
            self.hooks.remove()

    @untracked()
    def hold(self, banks: "list[FusedBank]", weights: list[Weight]) -> None:
        """Keep μ, and make the draw that the clock names."""
        self.hooks.install(self)
        for bank in banks:
            if not bank.draw():
                self.unfuse(bank)
                weights = weights + bank.weights
        done = self._already_deployed(weights) if self.is_deployed else ()
        # One at a time, while each is in the cache. Weights that share memory must all be kept
        # before any is perturbed, and copied only afterwards.
        sharing = {weight for weight in weights if id(weight.slot.parameter) in self._neighbours}
        for weight in sharing:
            weight.keep()
        for weight in weights:
            if weight not in sharing:
                weight.keep()
            if not self.is_deployed:
                weight.perturb()
            elif weight.context.name not in done:
                weight.deploy()
            if weight not in sharing:
                weight.copy_draw()
        for weight in sharing:
            weight.copy_draw()
        self.hooks.follow_means()
        torch.clear_autocast_cache()

    def _already_deployed(self, weights: list[Weight]) -> set[str]:
        return self.rule.already_deployed((w.shown(), w.context) for w in weights if not w.is_idle)

    def holding(self, ids: Ids) -> Holders:
        """Return those of `reached` that hold a draw."""
        for bank in self.banks:
            if bank.held and not bank.can_follow_weights():
                self.unfuse(bank)
        banks, weights = self.reached(ids)
        return [bank for bank in banks if bank.held], [w for w in weights if w.held]

    @untracked()
    def is_changed(self, ids: Ids) -> bool:
        """Whether somebody has written to the held draw. This waits for the device."""
        banks, weights = self.holding(ids)
        changed = any(bank.changed() for bank in banks) or any(map(Weight.is_changed, weights))
        return shards.any_process(self.shared_by, changed)

    def restore(self, ids: Ids = None) -> None:
        """Put μ back: bit for bit, but for what others have added to the draw."""
        if not self.held:
            return
        with untracked():
            banks, weights = self.holding(ids)
            for bank in banks:
                bank.restore()
            try:
                for weight in weights:
                    weight.absorb()
            finally:
                for weight in weights:
                    weight.put_back()
        self._end_draw()

    def _end_draw(self) -> None:
        if self._changes and not self.held:
            self.hooks.remove()
            self._changes.reshard()
        self.hooks.follow_means()
        torch.clear_autocast_cache()
        for module in self._hooked_modules:
            derived.recompute_weight(module)

    def commit(self) -> None:
        """Leave the deployed weights in the parameters for good."""
        for weight in self.weights:
            weight.held = False
        self._end_draw()
        self._forget_weights()

    def holds(self, weight: Weight) -> bool:
        """Whether it holds a draw. A fused one is unfused, so that callers may use `mean`."""
        for bank in self.banks:
            if bank.held and id(weight.slot.parameter) in bank.ids:
                self.unfuse(bank)
        return weight.held

    def shown(self, weight: Weight) -> Tensor:
        """`Weight.shown`, also during a fused draw, of which the weight itself knows nothing."""
        self.holds(weight)
        return weight.shown()

    @untracked()
    def adopt(self, weight: Weight) -> None:
        """Take what was loaded into a held draw for μ, and draw again around that."""
        if self.holds(weight):
            weight.adopt()
            self.hold([], [weight])

    def _for_the_rule(self, ids: Ids) -> Holders:
        """The kernels could not make a held draw again once the rule has changed its state."""
        for bank in self.reached(ids)[0]:
            if bank.held or not bank.can_follow_weights():
                self.unfuse(bank)
        return self.reached(ids)

    @untracked()
    def correct_gradients(self, ids: Ids) -> None:
        for holder in _trained(self._for_the_rule(ids)):
            holder.correct_gradient()

    @untracked()
    def update(self, ids: Ids, scale: float | Tensor) -> None:
        """Let the rule react to the gradients, unless there is none or one is not finite."""
        banks, weights = self._for_the_rule(ids)
        found = [*(bank.gradient_size() for bank in banks), *map(Weight.gradient_size, weights)]
        if not (sizes := [size for size in found if size is not None]):
            return
        total = reduce(torch.add, (size.to(sizes[0].device) for size in sizes))
        total = shards.sum_over(self.shared_by, total)
        for bank in banks:
            bank.update(scale, total)
        for weight in weights if weights and total.isfinite() else ():
            weight.update(scale)

    @untracked()
    def measure_steps(self, ids: Ids) -> None:
        """Record how far the optimiser has moved each tensor since its latest draw."""
        banks, weights = self._for_the_rule(ids)
        sharded = []
        if self.shared_by:  # In one order, although the processes may have unfused other banks.
            each = sorted(
                [*weights, *(w for b in banks for w in b.weights)], key=attrgetter("context.name")
            )
            sharded = [w for w in each if w.is_trained and "squared_step" in w.context.state]
        steps = [(weight.shared_by, weight.context.state["squared_step"]) for weight in sharded]
        with shards.summed_afresh(steps) if steps else nullcontext():
            for holder in _trained((banks, weights)):
                holder.measure_step()

    @untracked()
    def after_step(self, ids: Ids) -> None:
        self.refresh()
        for holder in _trained(self._for_the_rule(ids)):
            holder.after_step()
