"""σ as it is stored: whole CPU tensors and primitives, by parameter name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_sdr.sdr import shards
from lightning_sdr.sdr.selection import Slot

FORMAT_VERSION = 1


def check_version(state: Mapping[str, Any]) -> None:
    version = state.get("version")
    if not isinstance(version, int):
        raise ValueError(f"This is not a saved SDR state: it has no version, only {list(state)}.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The saved SDR state has format version {version}, newer than the {FORMAT_VERSION} "
            "that this release reads; upgrade lightning-sdr."
        )


def dump_slots(slots: Sequence[Slot]) -> dict[str, Any]:
    sigma = {
        slot.name: shards.gathered(shards.sharded_like(slot.sigma, slot.parameter)).to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        for slot in slots
        if slot.sigma is not None
    }
    return {
        "sigma": sigma,
        "untrained": [slot.name for slot in slots if slot.sigma is None],
        "early": [slot.name for slot in slots if slot.early],
    }


def load_slots(slots: Sequence[Slot], state: Mapping[str, Any]) -> None:
    """Change nothing unless all of `state` fits."""
    sigma, early = state["sigma"], set(state["early"])
    by_name = {name: slot for slot in slots for name in slot.names}
    advice = "load it with the model, include and exclude that it was made with"
    saved_names: dict[Slot, str] = {}
    for name in [*sigma, *state["untrained"]]:
        if name not in by_name:
            raise ValueError(f"The saved σ has {name!r}, which SDR does not select here; {advice}.")
        parameter = by_name[name].parameter
        if name in sigma and not is_lazy(parameter) and sigma[name].shape != parameter.shape:
            raise ValueError(
                f"The saved σ of {name!r} has shape {tuple(sigma[name].shape)}, but the parameter "
                f"has {tuple(parameter.shape)}; {advice}."
            )
        saved_names[by_name[name]] = name
    for slot in slots:
        if slot not in saved_names:
            raise ValueError(f"The saved σ lacks the parameter {slot.name!r}; {advice}.")
    for slot, name in saved_names.items():
        slot.early = name in early
        slot.sigma = None
        if name in sigma:
            slot.sigma = shards.shard_of(sigma[name].to(torch.float32, copy=True), slot.parameter)
