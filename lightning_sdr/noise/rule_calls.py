"""Hands a bank's weights and gradients to each method of its rule."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.noise import shards
from lightning_sdr.noise.bank import Bank
from lightning_sdr.noise.rules.base import Gradients, seeded_for_all_processes, write
from lightning_sdr.noise.state import spread_like
from lightning_sdr.noise.tripwire import norms

Parts = list[tuple[Bank, Sequence[int]]]


@contextmanager
def untracked() -> Iterator[None]:
    """No gradients; and buffers first made during validation must serve training too."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def perturb(bank: Bank, positions: Sequence[int]) -> None:
    for _, weights in bank.opened(positions, write=True):
        bank.rule.perturb_all(weights)
    if bank.rule.spares_padding:
        bank.spare_padding(positions)


def deploy(bank: Bank, positions: Sequence[int]) -> None:
    for _, weights in bank.opened(positions, write=True):
        pairs = list(weights)
        done = getattr(bank.rule, "recognise", lambda some: [None] * len(some))(pairs)
        for weight, context in (pair for pair, it in zip(pairs, done, strict=True) if not it):
            # From the name alone, so that what is evaluated is what ships.
            with seeded_global_generator(derive_seed("deploy", context.name), weight.device):
                write(weight, bank.rule.deploy(weight, context), context)


@untracked()
def after_step(parts: Parts) -> None:
    for bank, positions in parts:
        if bank.rule.uses("after_step"):
            trained = [at for at in positions if bank.parameters[at].requires_grad]
            for _, weights in bank.opened(trained, write=True):
                for weight, context in weights:
                    with seeded_for_all_processes("after step", weight, context):
                        write(weight, bank.rule.after_step(weight, context), context)


def _gradient(bank: Bank, at: int) -> Tensor | None:
    gradient = bank.parameters[at].grad
    return None if gradient is None else shards.local(gradient).to_dense()


@untracked()
def update(parts: Parts, scale: float | Tensor) -> None:
    """Show the rule the gradients, if there are any."""
    if not any(bank.rule.uses("update") for bank, _ in parts):
        return
    gradients = [{at: _gradient(bank, at) for at in positions} for bank, positions in parts]
    overflows = [
        shards.sum_over(bank.kind.groups, norms(present).sum().isfinite().logical_not().float())
        for (bank, _), own in zip(parts, gradients, strict=True)
        if (present := [gradient for gradient in own.values() if gradient is not None])
    ]
    if not overflows:
        return
    finite = torch.stack([overflow.to(overflows[0].device) for overflow in overflows]).sum() == 0
    for (bank, positions), own in zip(parts, gradients, strict=True):
        for some, weights in bank.opened(positions, write=False):
            seen = [g if (g := own[at]) is None else bank.as_rule_sees(g, at) for at in some]
            bank.rule.update_all(weights, Gradients(seen, scale, finite))


@untracked()
def correct_gradients(parts: Parts) -> None:
    for bank, positions in parts:
        if not bank.rule.uses("correct_gradient"):
            continue
        gradients = {at: bank.parameters[at].grad for at in positions}
        dense = {at: g for at, g in gradients.items() if g is not None and not g.is_sparse}
        for some, weights in bank.opened(list(dense), write=False):
            for at, (weight, context) in zip(some, weights, strict=True):
                part = shards.local(dense[at])
                seen = bank.as_rule_sees(part, at)
                bank.rule.correct_gradient(weight, seen, context)
                if bank.kind.gathered:
                    part.copy_(bank.own_part(seen, at))


def _sigmas(bank: Bank) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each position with μ and σ, both as the rule sees them."""
    for some, weights in (
        bank.opened(bank.everything, write=False) if bank.rule.uses("sigma") else ()
    ):
        for at, (weight, context) in zip(some, weights, strict=True):
            if (sigma := bank.rule.sigma(weight, context)) is not None:
                yield at, weight, spread_like(sigma, weight.shape, context.padding_row)


@untracked()
def sigmas(banks: Sequence[Bank]) -> dict[str, Tensor]:
    """Return σ by name, each with its parameter's shape and sharding."""
    found = {}
    for bank in banks:
        parts = {at: bank.own_part(sigma, at) for at, _, sigma in _sigmas(bank)}
        for at, slot in enumerate(bank.slots):
            stored = slot.context.state.get("sigma") if bank.rule.stores_sigma else None
            if stored is not None and bank.has_values and stored.shape != slot.context.shape:
                # Users may edit a stored σ, so each weight needs its own.
                parts[at] = slot.context.state["sigma"] = parts[at].clone()
            if at not in parts and bank.rule.uses("sigma") and not bank.kept[at].numel():
                parts[at] = bank.kept[at].float()  # An empty shard.
            if at in parts:
                found[slot.name] = shards.sharded_like(parts[at], slot.parameter)
    return found


@untracked()
def summary(banks: Sequence[Bank]) -> dict[str, float]:
    """Describe σ over all perturbed weights. Under FSDP2 every process must call it."""
    totals = torch.zeros(4, dtype=torch.float64)
    for bank in banks:
        sums = torch.zeros(4, dtype=torch.float32, device=bank.kind.device)
        for _, weight, sigma in _sigmas(bank):
            # One value of each broadcast axis stands for all of it.
            distinct = sigma[tuple(slice(None if step else 1) for step in sigma.stride())].float()
            repeats = sigma.numel() / distinct.numel()
            sums[0] += distinct.sum() * repeats
            sums[1] += distinct.norm().square() * repeats
            sums[2] += norms([weight])[0].square()
            sums[3] += weight.numel()
        totals += (sums if bank.kind.gathered else shards.sum_over(bank.kind.groups, sums)).cpu()
    sigma_sum, squared_sigma, squared_mean, count = totals.tolist()
    return {
        "sigma_mean": sigma_sum / count if count else 0.0,
        "noise_to_weight": math.sqrt(squared_sigma / squared_mean) if squared_mean else 0.0,
    }
