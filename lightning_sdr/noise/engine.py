"""Keeps μ, draws, and restores, for a whole model. It knows no rule and no trainer.

The contract with others who write to the weights: outside a draw the weights are theirs, and
whatever they add to a draw is added to μ.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.distributed import ProcessGroup, get_global_rank
from torch.optim import Optimizer

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import some_names
from lightning_sdr._versions import is_older
from lightning_sdr.noise import kernels, shards
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.context import Clock
from lightning_sdr.noise.leaks import DerivedWeights, MeansInStateDict
from lightning_sdr.noise.memory import Aliases, untracked
from lightning_sdr.noise.presenter import Kind
from lightning_sdr.noise.selection import Selection, Slot
from lightning_sdr.noise.snapshot import Snapshot

_ONE_COUNTER_AT_A_TIME = is_older("torch", "2.7")

# The ids of some parameters. None is all of them.
Ids = Collection[int] | None


def parameter_ids(optimizer: Optimizer) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}


def _versions_of(parameters: tuple[Tensor, ...]) -> ExitStack:
    """Return a context whose end sets autograd's version counters back to what they are now."""
    stack = ExitStack()
    for some in parameters if _ONE_COUNTER_AT_A_TIME else [parameters]:
        stack.enter_context(_unsafe_preserve_version_counter(some))
    return stack


class Engine:
    """Sorts the selected parameters into banks, and takes those through a draw together.

    Attributes:
        remembers: Keep a copy of each draw, as code that may write it back follows backward.
    """

    def __init__(self, model: nn.Module, selection: Selection, seed: int) -> None:
        self.model, self.selection, self.rule = model, selection, selection.rule
        self.clock = Clock(seed)
        self.slots: list[Slot] | None = None
        self.remembers = self._deployed = False
        self._forget_banks()

    def _forget_banks(self) -> None:
        self.banks: list[Bank] = []
        self._neighbours: Mapping[int, set[int]] = {}
        self._snapshot: Snapshot | None = None
        self._derived = DerivedWeights(nn.Module())
        self._hook = MeansInStateDict(None, (), {})
        self._has_drawn = False

    def __getstate__(self) -> dict[str, Any]:
        # Pickling would part the banks' views from the memory that they share.
        copy = object.__new__(Engine)
        copy.__dict__.update(self.__dict__)
        copy._forget_banks()
        return copy.__dict__

    @property
    def held(self) -> bool:
        return any(bank.held for bank in self.banks)

    def release(self) -> None:
        """Free everything but the rule's state."""
        self.restore()
        self._forget_banks()

    def reset(self) -> None:
        """Forget that too."""
        self.release()
        self.slots, self.clock = None, Clock(self.clock.seed)

    def select(self) -> list[Slot]:
        """Match the globs against the model as it is now, and free the banks."""
        self.release()
        Snapshot(self.model, ()).reshard()
        self.slots = self.selection.apply(self.model, self.clock, self.slots)
        self.rule.check([slot.context for slot in self.active_slots()])
        return self.slots

    def active_slots(self) -> list[Slot]:
        return list(filter(self.selection.is_active, self.slots or ()))

    def refresh(self) -> list[Slot]:
        """Rebuild the banks if the model has changed since they were built."""
        if not (self.held or (self._snapshot and self._snapshot.matches())):
            self.select()
            self._build_banks()
        return self.slots or []

    @untracked()
    def _build_banks(self) -> None:
        active = self.active_slots()
        aliases = Aliases(self.model, (slot.parameter for slot in active))
        members: dict[Kind, list[Slot]] = defaultdict(list)
        for slot in active:
            if (key := id(slot.parameter)) not in aliases.hosts:
                members[kernels.kind_of(slot, self.rule, key in aliases.neighbours)].append(slot)
        self.banks = [kernels.bank_of(kind, self.rule, alike) for kind, alike in members.items()]
        self._neighbours = aliases.neighbours
        self._hook = MeansInStateDict(self.model, self.banks, aliases.hosts)
        self._derived = DerivedWeights(self.model)
        self._snapshot = Snapshot(self.model, self.slots or ())

    def banks_of(self, ids: Ids) -> list[Bank]:
        """Return those parameters, and any that share their memory, in banks of their own."""
        if ids is None:
            return self.banks
        reached = set(ids).union(*(near for key, near in self._neighbours.items() if key in ids))
        counts = {bank: len(reached.intersection(map(id, bank.parameters))) for bank in self.banks}
        if all(count in (0, len(bank.slots)) for bank, count in counts.items()):
            return [bank for bank, count in counts.items() if count]
        resume = self.pause(None)
        for slot in self.slots or ():
            slot.owners += (id(slot.parameter) in reached,)
        self._build_banks()
        resume()
        return self.banks_of(ids)

    def draw(self, *key: int | str) -> None:
        """Perturb the weights. A parameter's draw depends on the seed, the rank and `key` alone."""
        self.refresh()
        if not self._has_drawn and self.rule.uses("deploy"):
            for slot in self.active_slots():
                slot.ships_changed = True
        self._has_drawn, self._deployed = True, False
        self.clock.draw = "/".join(map(str, (self.clock.seed, shards.rank(), *key)))
        self._hold(self.banks)

    def deploy(self) -> None:
        """Hold the weights that will ship."""
        self.refresh()
        self._deployed = True
        self._hold(self.banks)

    @untracked()
    def _hold(self, banks: Sequence[Bank]) -> None:
        self._hook.install()
        for bank in banks:
            bank.keep()
        for bank in banks:
            bank.perturb(self._deployed)
        for bank in banks:
            bank.seal(self._deployed, self.remembers and not self._deployed)
        torch.clear_autocast_cache()

    @untracked()
    def is_changed(self, ids: Ids) -> bool:
        """Whether somebody has written to the held draw. This waits for the device."""
        held = (bank for bank in self.banks_of(ids) if bank.held)
        return any(shards.any_process(b.kind.shared_by, bool(b.changed())) for b in held)

    def restore(self, ids: Ids = None) -> None:
        """Put μ back: bit for bit, but for what others have added to the draw."""
        if not self.held or not (banks := [bank for bank in self.banks_of(ids) if bank.held]):
            return
        with untracked():
            try:
                for bank in banks:
                    bank.absorb()
            finally:
                for bank in banks:
                    bank.put_back()
        if self._snapshot and not self.held:
            self._hook.remove()
            self._snapshot.reshard()
        torch.clear_autocast_cache()
        self._derived.refresh()

    def commit(self) -> None:
        """Leave the draw in the parameters for good."""
        self._hook.remove()
        self._derived.refresh()
        self._forget_banks()

    def pause(self, ids: Ids) -> Callable[[], None]:
        """Put μ back for a while. The result repeats the draw, around whatever μ is by then."""
        with untracked():
            marks = {bank: bank.bookmark() for bank in self.banks_of(ids) if bank.held}
        parameters = tuple(p for bank in marks for p in bank.parameters)
        # A graph from before the pause is valid again after it, and one from within it is not.
        versions, which = _versions_of(parameters), (self.clock.draw, self._deployed)
        self.restore(ids)

        def resume() -> None:
            if parameters and self._snapshot:
                self._snapshot.reshard()
                self.clock.draw, self._deployed = which
                banks = [bank for bank in self.banks_of(set(map(id, parameters))) if not bank.held]
                with versions, untracked():
                    ready = {b: it for b in banks if (it := marks.get(b)) and b.holds_mean()}
                    # A user's rule is not asked twice, unless its draw needs every process.
                    asked = self.rule.batched or any(bank.kind.shared_by for bank in banks)
                    self._hold([bank for bank in banks if asked or bank not in ready])
                    for go_back in ready.values():
                        go_back()

        return resume

    @untracked()
    def reconcile(self, replicas: ProcessGroup) -> bool:
        """Give all replicas the first one's μ where a draw was changed; say whether any was.

        Each has absorbed a change to its own draw, and DDP would never bring them together again.
        """
        pairs = [(bank, bank.take_absorbed()) for bank in self.banks]
        flags = torch.tensor([at in some for bank, some in pairs for at in range(len(bank.slots))])
        changed = shards.sum_over((replicas,), flags.int()).tolist()
        for weight in compress((p for bank in self.banks for p in bank.parameters), changed):
            first = weight.clone(memory_format=torch.contiguous_format)
            torch.distributed.broadcast(first, get_global_rank(replicas, 0), replicas)
            weight.copy_(first)
        return any(changed)

    @untracked()
    def refuse_copies(self, *, may_wait: bool, final: bool = False) -> None:
        """Stop if the latest draw has been written back over μ. `final` is the last look at it."""
        names = [name for bank in self.banks for name in bank.undo_copies(may_wait)]
        for bank in self.banks if final and not self.held else ():
            bank.forget_draw()
        if names:
            raise RefusalError(
                f"{some_names(list(map(repr, names)))} got back values that were saved during the "
                "step, when they held weight noise; that would leave the noise in the model. Save "
                "them inside `with callback.exact():`, or `with noise.exact():` in a plain loop."
            )

    @untracked()
    def show_gradients(self, ids: Ids, scale: float | Tensor, *, update: bool) -> None:
        """Let the rule correct the gradients, and then react to them unless one is not finite."""
        banks = self.banks_of(ids)
        for bank in banks if self.rule.uses("correct_gradient") else ():
            if bank.kind.trained:
                bank.correct_gradients()
        if update and self.rule.uses("update"):
            found = [it for bank in banks if (it := bank.overflow()) is not None]
            for bank in banks if found else ():
                bank.update(scale, reduce(torch.add, (it.to(bank.kind.device) for it in found)))

    @untracked()
    def after_step(self, ids: Ids) -> None:
        if self.rule.uses("after_step"):
            self.refresh()
            for bank in self.banks_of(ids):
                if bank.kind.trained:
                    bank.after_step()
