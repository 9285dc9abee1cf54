"""A rule's state as it is stored: whole CPU tensors and primitives, by parameter name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_sdr._checks import check_version
from lightning_sdr._errors import RefusalError
from lightning_sdr.noise import shards
from lightning_sdr.noise.selection import Slot

FORMAT_VERSION = 1


def check_state(state: Mapping[str, Any]) -> None:
    if "version" not in state:
        raise RefusalError(
            f"This is not a saved noise state: it has no version, only {list(state)}."
        )
    check_version("The saved noise state", state["version"], FORMAT_VERSION)


def spread_like(sigma: Tensor, shape: torch.Size, padding_row: int | None) -> Tensor:
    """Give a σ that many weights share their shape, but not their memory."""
    if sigma.shape == shape:
        return sigma
    if padding_row is not None:
        sigma = sigma.expand(torch.broadcast_shapes(sigma.shape, (shape[0], 1))).clone()
        sigma[padding_row] = 0
    return sigma.expand(shape)


def stored_sigma(slot: Slot) -> Tensor:
    sigma = slot.context.state["sigma"]
    return shards.sharded_like(sigma, slot.parameter) if slot.on_shards else _spread(slot, sigma)


def _spread(slot: Slot, sigma: Tensor) -> Tensor:
    shape = slot.context.shape
    return spread_like(sigma, shape, slot.padding_row) if shape else sigma


def _saved(slot: Slot, value: Tensor) -> Tensor:
    if slot.on_shards:
        value = shards.gathered(shards.sharded_like(value, slot.parameter))
    return value.to("cpu", copy=True, memory_format=torch.contiguous_format)


def dump_slots(slots: Sequence[Slot], *, with_sigma: bool) -> dict[str, Any]:
    saved = {s.name: {key: _saved(s, v) for key, v in s.context.state.items()} for s in slots}
    sigma = {
        slot.name: _spread(slot, saved[slot.name].pop("sigma"))
        for slot in slots
        if with_sigma and "sigma" in slot.context.state
    }
    others = {name: own for name, own in saved.items() if own}
    return {
        "sigma": sigma,
        "untrained": [name for name in saved if name not in sigma and name not in others],
        "early": [slot.name for slot in slots if slot.context.early],
    } | ({"state": others} if others else {})


def load_slots(slots: Sequence[Slot], state: Mapping[str, Any], *, needs_state: bool) -> None:
    """Change nothing unless all of `state` fits."""
    sigma, others, early = state["sigma"], state.get("state", {}), set(state["early"])
    if not needs_state and not others:
        return
    by_name = {name: slot for slot in slots for name in slot.names}
    advice = "load it with the model, include and exclude that it was made with"
    saved_names: dict[Slot, str] = {}
    for name in [*sigma, *others, *state["untrained"]]:
        if name not in by_name:
            raise RefusalError(f"The saved σ has {name!r}, which is not selected here; {advice}.")
        parameter = by_name[name].parameter
        if name in sigma and not is_lazy(parameter) and sigma[name].shape != parameter.shape:
            raise RefusalError(
                f"The saved σ of {name!r} has shape {tuple(sigma[name].shape)}, but the parameter "
                f"has {tuple(parameter.shape)}; {advice}."
            )
        saved_names[by_name[name]] = name
    for slot in slots:
        if slot not in saved_names:
            raise RefusalError(f"The saved σ lacks the parameter {slot.name!r}; {advice}.")
    for slot, name in saved_names.items():
        own = others.get(name, {}) | ({"sigma": sigma[name]} if name in sigma else {})
        slot.context.early = name in early
        slot.context.state = {
            key: value.clone(memory_format=torch.contiguous_format) for key, value in own.items()
        }
        slot.started, slot.on_shards = bool(own), False
