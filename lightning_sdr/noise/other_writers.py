"""Keeps account of what others write to the weights, while a draw is held and just after."""

import warnings
from collections.abc import Sequence
from typing import Any

from lightning_sdr.noise import rule_calls, write_backs
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.rule_calls import Parts, untracked
from lightning_sdr.noise.write_backs import Trail


class OtherWriters:
    """One engine's record, which outlives its banks.

    Attributes:
        watchful: Audit and copy every draw, as others are likely to write to the weights in a step.
        may_wait: Audits may wait for an accelerator.
    """

    def __init__(self) -> None:
        self.watchful = self.may_wait = False
        self._erased: set[str] = set()
        self._lost: list[str] = []
        self._trails: dict[tuple[Bank, int], Trail] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A pickled engine leaves its banks behind.
        return self.__dict__ | {"_trails": {}}

    def follow(self, parts: Parts) -> None:
        """Copy the draw that has just been made, if somebody may write it back."""
        if self.watchful and self.may_wait:
            with untracked():
                for bank, positions in parts:
                    self._start_trails(bank, positions if bank.has_values else ())

    def _start_trails(self, bank: Bank, positions: Sequence[int]) -> None:
        for at in positions:
            weight = bank.parameters[at]
            self._trails[bank, at] = Trail(
                bank.slots[at].name, weight, bank.kept[at], weight.clone()
            )

    def have_touched(self, held: Parts) -> bool:
        with untracked():
            return any(
                bank.slots[at].name not in self._erased
                for bank, positions in held
                for at in bank.tripwire.touched(positions)
            )

    def note_lost(self, held: Parts) -> None:
        """Record the writes that restoring μ is about to erase. Call it under `untracked`."""
        for bank, positions in held:
            for at in bank.tripwire.touched(positions):
                self._note_write(bank, at)

    def _note_write(self, bank: Bank, at: int) -> None:
        self.watchful, name = True, bank.slots[at].name
        if name in self._erased or bank.tripwire.is_back(at) or bank.holds_mean(at):
            return
        if not (self.may_wait and bank.has_values):
            self._lost.append(name)
            return
        written = bank.parameters[at].clone()
        if (bank, at) not in self._trails:
            bank.parameters[at].copy_(bank.kept[at])
            rule_calls.perturb(bank, [at])
            self._start_trails(bank, [at])
        trail = self._trails[bank, at]
        trail.erased = written.sub_(trail.draw).nan_to_num_(0, 0, 0)

    def _loose_trails(self) -> list[Trail]:
        return [trail for (bank, at), trail in self._trails.items() if at not in bank.held]

    def mend(self) -> None:
        """Take the noise out of whatever was written since μ came back."""
        with untracked():
            write_backs.mend(self._loose_trails())

    def accept_weights(self) -> None:
        """An optimiser has run at μ, so whatever it wrote is free of noise."""
        with untracked():
            for trail in self._loose_trails():
                trail.mark()

    def drop_trails(self) -> None:
        """Keep only those of erased changes, which their author may yet take back."""
        self._trails = {key: t for key, t in self._trails.items() if t.erased is not None}

    def warn_of_lost(self) -> None:
        lost = self._lost + [trail.name for trail in self._trails.values()]
        self._lost, self._trails, is_first = [], {}, not self._erased
        self._erased.update(lost)
        if lost and is_first:
            warnings.warn(
                f"{lost[0]!r} was written to while it held noise, and restoring μ erased that; "
                "write to it before training_step or after the optimiser's step, or pass "
                f"exclude={lost[:3]}.",
                stacklevel=3,
            )
