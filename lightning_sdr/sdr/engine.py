"""Draw, restore and update, for `WeightNoise` and the callback alike."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_sdr._seeding import derive_seed
from lightning_sdr.sdr import shards, state
from lightning_sdr.sdr.bank import Bank
from lightning_sdr.sdr.layout import build_banks
from lightning_sdr.sdr.leaks import DerivedWeights, MeansInStateDict
from lightning_sdr.sdr.rule import Rule
from lightning_sdr.sdr.selection import Fingerprint, Slot, select


class Engine:
    """Where a method takes `optimizer`, an index into `optimizers`, None means all parameters."""

    def __init__(self, model: nn.Module, rule: Rule, seed: int) -> None:
        self.model = model
        self.rule = rule
        self.seed = seed
        self.epoch = 0
        self.optimizers: Sequence[Optimizer] = ()
        self.slots: list[Slot] | None = None
        self.banks: list[Bank] = []
        self._draws = 0
        self._owned: list[list[int]] = []
        self._fingerprint: Fingerprint | None = None
        self._derived: DerivedWeights | None = None
        self._hook: RemovableHandle | None = None
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        # Pickling would part the banks' views from the memory that they share.
        return self.__dict__ | {"banks": [], "_fingerprint": None, "_hook": None}

    @property
    def held(self) -> bool:
        return self._hook is not None

    def select(self) -> list[Slot]:
        """Match the globs against the model as it is now, and free the banks."""
        self.release()
        Fingerprint(self.model, ()).reshard()
        self.slots = select(self.model, self.rule, self.slots)
        return self.slots

    def release(self) -> None:
        """Free everything but σ."""
        self.restore()
        self.banks, self._fingerprint = [], None

    def reset(self) -> None:
        """Forget σ too."""
        self.release()
        self.slots, self._draws, self.epoch = None, 0, 0

    def refresh(self) -> list[Slot]:
        """Rebuild the banks if the model has changed since they were built."""
        if not self.held:
            owned = [
                list(map(id, chain.from_iterable(g["params"] for g in optimizer.param_groups)))
                for optimizer in self.optimizers
            ]
            if self._fingerprint:
                self._fingerprint.reshard()
            if not (self._fingerprint and self._fingerprint.matches() and owned == self._owned):
                # Banks first built during validation must serve training too.
                with torch.inference_mode(False), torch.no_grad():
                    slots = self.select()
                    ids = list(map(set, owned))
                    self.banks = build_banks(slots, self.rule, ids, self.seed, self.epoch)
                self._owned, self._derived = owned, DerivedWeights(self.model)
                self._fingerprint = Fingerprint(self.model, slots)
        return self.slots or []

    def _banks_of(self, optimizer: int | None) -> list[Bank]:
        return [b for b in self.banks if optimizer is None or optimizer in b.kind.optimizers]

    def _check_not_held(self) -> None:
        if self.held:
            raise RuntimeError("A draw is already held; leave that step or `sampled()` first.")

    def draw(self, *key: int | str) -> None:
        """Set the weights to μ + σ·ε, where ε depends on the seed, the rank and `key` alone."""
        self._check_not_held()
        self.refresh()
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self._hook = self.model.register_state_dict_post_hook(MeansInStateDict(self.banks))
        with torch.no_grad():
            for index, bank in enumerate(self.banks):
                seed = derive_seed(self.seed, rank, index, *key)
                generator = torch.Generator(bank.kind.device).manual_seed(seed)
                bank.draw(self.rule.fill_epsilon, generator)
        torch.clear_autocast_cache()

    def restore(self, optimizer: int | None = None) -> None:
        """Put μ back, bit for bit. Without a held draw it does nothing."""
        if self._hook is None:
            return
        with torch.no_grad():
            erased = [name for bank in self._banks_of(optimizer) for name in bank.restore()]
        if not any(bank.held for bank in self.banks):
            self._hook.remove()
            self._hook = None
            if self._fingerprint:
                self._fingerprint.reshard()
        torch.clear_autocast_cache()
        if self._derived:
            self._derived.refresh()
        if erased and not self._warned:
            self._warned = True
            warnings.warn(
                f"{erased[0]!r} was written to while it held noise, and restoring μ erased that; "
                f"write to it after the optimiser's step, or pass exclude={erased[:3]}.",
                stacklevel=2,
            )

    @contextmanager
    def sampled(self) -> Iterator[None]:
        self._check_not_held()  # Before the `try`, whose restore would end the outer draw.
        self._draws += 1
        try:
            self.draw("sampled", self._draws)
            yield
        finally:
            self.restore()

    def update(self, grad_scale: float | Tensor = 1.0, optimizer: int | None = None) -> None:
        """Apply the σ rule once, from `.grad`."""
        self.restore(optimizer)
        self.refresh()
        banks = self._banks_of(optimizer)
        with torch.no_grad():
            overflows = [o for bank in banks if (o := bank.stage_gradients()) is not None]
            if not overflows:
                return
            # Tensors carry the decision to skip, since a branch would wait for the device.
            finite = torch.stack([o.to(overflows[0].device) for o in overflows]).sum() == 0
            for bank in banks:
                if bank.kind.sustained:
                    bank.follow_means(self.rule.ratio_at(self.epoch))
                    continue
                factor = self.rule.early_layer_factor if bank.kind.early else 1.0
                zeta = torch.where(finite, factor * self.rule.zeta_at(self.epoch), 1.0)
                beta = torch.where(finite, self.rule.beta, 0.0) / grad_scale
                bank.follow_gradients(
                    beta.to(bank.kind.device, torch.float32),
                    zeta.to(bank.kind.device, torch.float32),
                )

    def follow_means(self) -> None:
        """Set lasting noise to its level at the present weights."""
        self.refresh()
        with torch.no_grad():
            for bank in self.banks:
                if bank.kind.sustained:
                    bank.follow_means(self.rule.ratio_at(self.epoch))

    def sigma(self) -> dict[str, Tensor]:
        return {
            slot.name: shards.sharded_like(slot.sigma, slot.parameter)
            for slot in self.refresh()
            if slot.sigma is not None
        }

    def summary(self) -> dict[str, float]:
        """Describe σ over all trainable weights. Under FSDP2 every process must call it."""
        self.refresh()
        totals = torch.zeros(4, dtype=torch.float64)
        with torch.no_grad():
            for bank in self.banks:
                squares = torch.stack(torch._foreach_norm(bank.sigmas)).square().sum()
                sums = torch.stack([bank.flat_sigma.sum(), squares])
                totals[:2] += shards.sum_over(bank.kind.groups, sums).cpu()
                totals[2] += bank.squared_means().sum().cpu()
                totals[3] += bank.sizes.sum().cpu()
        sigma, squared_sigma, squared_mean, count = totals.tolist()
        return {
            "zeta": self.rule.zeta_at(self.epoch),
            "sigma_mean": sigma / count if count else 0.0,
            "noise_to_weight": math.sqrt(squared_sigma / squared_mean) if squared_mean else 0.0,
        }

    def state_dict(self) -> dict[str, Any]:
        counters = {"seed": self.seed, "draws": self._draws, "epoch": self.epoch}
        return {"version": state.FORMAT_VERSION, **counters, **state.dump_slots(self.refresh())}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state.check_version(saved)
        state.load_slots(self.select(), saved)
        self.seed, self._draws, self.epoch = saved["seed"], saved["draws"], saved["epoch"]
