"""Keeps, draws and restores, for `WeightNoise` and the callback alike. It knows no rule."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_sdr.noise import rule_calls, state
from lightning_sdr.noise.aliases import Aliases
from lightning_sdr.noise.bank import Bank, Kind
from lightning_sdr.noise.context import Clock
from lightning_sdr.noise.leaks import DerivedWeights, MeansInStateDict
from lightning_sdr.noise.other_writers import OtherWriters
from lightning_sdr.noise.rule_calls import Parts, untracked
from lightning_sdr.noise.selection import Fingerprint, Selection, Slot
from lightning_sdr.noise.streams import is_readable
from lightning_sdr.noise.tripwire import same_versions

# Draws whose values are all read back, to find masks and other people's writes.
_FIRST_AUDITS, _AUDIT_EVERY = 4, 100

Ids = Collection[int] | None


class Engine:
    """Where a method takes `ids`, those of some parameters, None means all of them."""

    def __init__(self, model: nn.Module, selection: Selection, seed: int) -> None:
        self.model = model
        self.selection = selection
        self.rule = selection.rule
        self.clock = Clock(seed)
        self.writers = OtherWriters()
        self.slots: list[Slot] | None = None
        self._sampled = self._draws = 0
        self._forget_layout()

    def _forget_layout(self) -> None:
        self.banks: list[Bank] = []
        self._neighbours: Mapping[int, set[int]] = {}
        self._fingerprint: Fingerprint | None = None
        self._derived = DerivedWeights(nn.Module())
        self._hook = MeansInStateDict(None, (), {})
        self._has_drawn = False

    def __getstate__(self) -> dict[str, Any]:
        # Pickling would part the banks' views from the memory that they share.
        copy = object.__new__(Engine)
        copy.__dict__.update(self.__dict__)
        copy._forget_layout()
        return copy.__dict__

    @property
    def held(self) -> bool:
        return any(bank.held for bank in self.banks)

    def select(self) -> list[Slot]:
        """Match the globs against the model as it is now, and free the banks."""
        self.release()
        Fingerprint(self.model, ()).reshard()
        self.slots = self.selection.apply(self.model, self.clock, self.slots)
        self.rule.check([slot.context for slot in self.slots if self.selection.is_active(slot)])
        return self.slots

    def release(self) -> None:
        """Free everything but the rule's state."""
        self.conclude()
        self._forget_layout()

    def reset(self) -> None:
        """Forget the state too."""
        self.release()
        self.slots, self._sampled, self.clock = None, 0, Clock(self.clock.seed)

    def refresh(self) -> list[Slot]:
        """Rebuild the banks if the model has changed since they were built."""
        if not self.held:
            self._reshard()
            if not (self._fingerprint and self._fingerprint.matches()):
                with untracked():
                    self._lay_out(self.select())
        return self.slots or []

    def _lay_out(self, slots: list[Slot]) -> None:
        active = list(filter(self.selection.is_active, slots))
        aliases = Aliases(self.model, (slot.parameter for slot in active))
        members: dict[Kind, list[Slot]] = defaultdict(list)
        for slot in active:
            if id(slot.parameter) not in aliases.hosts:
                members[Kind.of(slot, self.rule.rule_for(slot.parameter.dim()))].append(slot)
        self.banks = [
            Bank(kind, self.rule.rule_for(alike[0].parameter.dim()), alike)
            for kind, alike in members.items()
        ]
        for bank in self.banks:
            if type(bank.kept[0]) is torch.Tensor and not bank.kept[0].is_meta:
                bank.find_masks()
        self._neighbours = aliases.neighbours
        self._hook = MeansInStateDict(self.model, self.banks, aliases.hosts)
        self._derived = DerivedWeights(self.model)
        self._fingerprint = Fingerprint(self.model, slots)

    def _reshard(self) -> None:
        if self._fingerprint:
            self._fingerprint.reshard()

    def parts(self, ids: Ids = None) -> Parts:
        """Return those parameters, and any that share their memory, by bank."""
        if ids is None:
            return [(bank, bank.everything) for bank in self.banks]
        reached = set(ids).union(*(near for key, near in self._neighbours.items() if key in ids))
        found = [
            (bank, [at for at, p in enumerate(bank.parameters) if id(p) in reached])
            for bank in self.banks
        ]
        return [(bank, positions) for bank, positions in found if positions]

    def _held(self, ids: Ids = None) -> Parts:
        held = [(bank, bank.held_among(some)) for bank, some in self.parts(ids)]
        return [(bank, positions) for bank, positions in held if positions]

    def _check_not_held(self) -> None:
        if self.held:
            raise RuntimeError("A draw is already held; leave that step or `sampled()` first.")

    def draw(self, *key: int | str) -> None:
        """Perturb the weights. A parameter's draw depends on the seed, the rank and `key` alone."""
        self._check_not_held()
        self.refresh()
        if not self._has_drawn and self.rule.uses("deploy"):
            self._mark_as_shipped(self.perturbed_names())
        self._has_drawn = True
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.clock.draw = "/".join(map(str, (self.clock.seed, rank, *key)))
        self._draws += 1
        self._hold_draw(self.parts())

    def _mark_as_shipped(self, names: Sequence[str]) -> None:
        named = set(names)
        for slot in self.slots or ():
            slot.ships_changed |= slot.name in named

    def _hold_draw(self, parts: Parts) -> None:
        self._hold(parts, rule_calls.perturb)
        self.writers.follow(parts)

    @contextmanager
    def deployed(self) -> Iterator[None]:
        """Hold the weights that will ship."""
        self._check_not_held()
        self.refresh()
        try:
            self._hold(self.parts(), rule_calls.deploy)
            yield
        finally:
            self.conclude()

    def _hold(self, parts: Parts, change: Callable[[Bank, Sequence[int]], None]) -> None:
        due = self._draws <= _FIRST_AUDITS or self._draws % _AUDIT_EVERY == 0
        self._hook.install()
        with untracked():
            # All are kept before any is changed, as they may overlap.
            for bank, positions in parts:
                bank.keep(positions)
            for bank, positions in parts:
                if due and self._can_audit(bank):
                    bank.find_masks()
                change(bank, positions)
            for bank, positions in parts:
                thorough = (due or self.writers.watchful) and self._can_audit(bank)
                bank.arm(positions, thorough=thorough)
        torch.clear_autocast_cache()

    def audit_next_draw(self) -> None:
        self._draws = min(self._draws, _FIRST_AUDITS - 1)

    def _can_audit(self, bank: Bank) -> bool:
        return self.writers.may_wait or is_readable(bank.kept[0])

    def is_disturbed(self, ids: Ids) -> bool:
        """Whether somebody has written to the held draw, and is not known to leave it at that."""
        return self.writers.have_touched(self._held(ids))

    def restore(self, ids: Ids = None) -> Parts:
        """Put μ back, bit for bit, and return where it was away."""
        if not self.held or not (parts := self._held(ids)):
            return []
        with untracked():
            try:
                self.writers.note_lost(parts)
            finally:
                for bank, positions in parts:
                    bank.put_back(positions)
        if not self.held:
            self._hook.remove()
            self._reshard()
        torch.clear_autocast_cache()
        self._derived.refresh()
        return parts

    def end_step(self) -> None:
        self.restore()
        self.writers.mend()
        self.writers.drop_trails()

    def conclude(self) -> None:
        """End the step for good: nobody will take back a change any more."""
        self.end_step()
        self.writers.warn_of_lost()

    def pause(self, ids: Ids) -> Callable[[], None]:
        """Put μ back for a while. The result repeats the draw, around whatever μ is by then."""
        parameters = tuple(bank.parameters[at] for bank, some in self._held(ids) for at in some)
        # A graph that was built at the draw stays valid, as the same values return.
        with same_versions(parameters):
            parts = self.restore(ids)

        def resume() -> None:
            if parts and not any(bank.held.intersection(some) for bank, some in parts):
                self._reshard()
                with same_versions(parameters):
                    self._hold_draw(parts)
                for bank, _ in parts:
                    bank.tripwire.accept_versions()

        return resume

    @contextmanager
    def sampled(self) -> Iterator[None]:
        self._check_not_held()  # Before the `try`, whose restore would end the outer draw.
        self._sampled += 1
        try:
            self.draw("sampled", self._sampled)
            yield
        finally:
            self.conclude()

    def perturbed_names(self) -> list[str]:
        return [slot.name for slot in self.slots or () if self.selection.is_active(slot)]

    def sigma(self) -> dict[str, torch.Tensor]:
        slots = self.refresh()
        stored = (s for s in slots if self.rule.stores_sigma and "sigma" in s.context.state)
        sigma = {slot.name: state.stored_sigma(slot) for slot in stored}
        sigma |= rule_calls.sigmas(self.banks)
        return {slot.name: sigma[slot.name] for slot in slots if slot.name in sigma}

    def summary(self) -> dict[str, float]:
        self.refresh()
        figures = self.rule.figures(self.clock)
        return figures | rule_calls.summary(self.banks) if self.rule.uses("sigma") else figures

    def state_dict(self) -> dict[str, Any]:
        slots = self.refresh()
        epoch = self.clock.epochs if self.clock.epochs % 1 else int(self.clock.epochs)
        counters = {"seed": self.clock.seed, "draws": self._sampled, "epoch": epoch}
        saved = state.dump_slots(slots, with_sigma=self.rule.stores_sigma)
        if self.rule.uses("deploy"):
            saved["perturbed"] = self.perturbed_names()
        return {"version": state.FORMAT_VERSION, **counters, **saved}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state.check_state(saved)
        state.load_slots(self.select(), saved, needs_state=self.rule.uses("initial_state"))
        self.clock.seed, self.clock.epochs = saved["seed"], saved["epoch"]
        self._sampled = saved["draws"]
        if self.rule.uses("deploy"):
            self._mark_as_shipped(saved.get("perturbed", ()))
