"""Sorts the trainable parameters into banks, and gives each its σ."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sdr._seeding import derive_seed
from lightning_sdr.sdr import shards
from lightning_sdr.sdr.bank import Bank, Kind
from lightning_sdr.sdr.rule import Rule
from lightning_sdr.sdr.selection import Slot

# ε passes through a scratch buffer: one that fits a CPU's cache, or keeps a GPU's launches few.
# The buffer's size is part of the random stream.
_CPU_SCRATCH = 2**16
_ACCELERATOR_SCRATCH = 2**22
_MOST_CHUNKS = 64


def _scratch(device: torch.device, weights: int) -> Tensor:
    least = _CPU_SCRATCH if device.type == "cpu" else _ACCELERATOR_SCRATCH
    size = min(max(least, weights // _MOST_CHUNKS), max(1, weights))
    return torch.empty(size, dtype=torch.float32, device=device)


def _fill_sigma(bank: Bank, rule: Rule, seed: int, epoch: int) -> None:
    levels = bank.sustained_levels(rule.ratio_at(epoch)) if bank.kind.sustained else None
    for index, (slot, sigma) in enumerate(zip(bank.slots, bank.sigmas, strict=True)):
        if slot.sigma is not None and slot.sigma.shape == sigma.shape:
            sigma.copy_(slot.sigma)
        elif levels:
            sigma.copy_(levels[index])
        else:
            own_seed = derive_seed(seed, "sigma", slot.name)
            if sigma.is_contiguous() and not bank.kind.groups:
                rule.fill_first_sigma(sigma, own_seed)
            else:  # Through a whole copy, so that neither layout nor sharding changes the values.
                first = rule.fill_first_sigma(sigma.new_empty(slot.parameter.shape), own_seed)
                sigma.copy_(shards.shard_of(first, slot.parameter))
        slot.sigma = sigma
    bank.silence_padding()


def build_banks(
    slots: Sequence[Slot], rule: Rule, owned: Sequence[set[int]], seed: int, epoch: int
) -> list[Bank]:
    """`owned` has the ids of each optimiser's parameters, where optimisers step apart."""
    members: dict[Kind, list[Slot]] = defaultdict(list)
    weights: Counter[torch.device] = Counter()
    # Pruning reorders parameters; by name, a resumed run still draws the same noise.
    for slot in sorted(slots, key=lambda slot: slot.name):
        parameter = slot.parameter
        if slot.trainable:
            sustained = rule.noise_ratio is not None and parameter.dim() > 1
            owners = tuple(index for index, ids in enumerate(owned) if id(parameter) in ids)
            groups = shards.shard_groups(parameter)
            kind = Kind(parameter.device, parameter.dtype, slot.early, sustained, owners, groups)
            members[kind].append(slot)
            weights[parameter.device] += shards.local(parameter).numel()
        elif slot.sigma is not None:
            slot.sigma = slot.sigma.clone()  # A view would keep its old bank's memory alive.
    scratches = {device: _scratch(device, count) for device, count in weights.items()}
    banks = [Bank(kind, alike, scratches[kind.device]) for kind, alike in members.items()]
    for bank in banks:
        _fill_sigma(bank, rule, seed, epoch)
    return banks
