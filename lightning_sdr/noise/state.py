"""A rule's state as it is stored: whole CPU tensors and primitives, by parameter name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_sdr._checks import check_version
from lightning_sdr._errors import RefusalError
from lightning_sdr.noise import sigmas
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import untracked
from lightning_sdr.noise.model.selection import Slot

FORMAT_VERSION = 3


def _empty() -> dict[str, Any]:
    clock = {"seed": None, "draws": 0, "epoch": 0}
    names: dict[str, list[str]] = {"perturbed": [], "untrained": [], "early": []}
    tensors: dict[str, dict[str, Tensor]] = {"sigma": {}, "state": {}, "exact": {}}
    return {"version": FORMAT_VERSION, "rule": {}} | tensors | clock | names


def upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier versions lack some keys, and version 1 had `step` from a plain loop."""
    if "version" not in saved:
        raise RefusalError(f"This is no saved noise state: it has no version, only {list(saved)}.")
    check_version("The saved noise state", saved["version"], FORMAT_VERSION)
    state = _empty() | {**saved, "version": FORMAT_VERSION}
    if "step" in state:
        state |= {"steps": [state.pop("step")], "batches_done": [0]}
    return state


@untracked()
def dump(engine: Engine | None) -> dict[str, Any]:
    if engine is None:
        return _empty()
    slots, rule, clock = engine.refresh(), engine.rule, engine.clock
    state = {
        slot.name: {key: shards.whole_copy(slot.state_tensor(key)) for key in slot.context.state}
        for slot in slots
    }
    sigma = {n: own.pop("sigma") for n, own in state.items() if rule.stores_sigma and own}
    # `noise_ratio`'s matrices have one σ each. It is for readers, and follows from the weights.
    for weight in engine.weights if rule.stores_sigma else ():
        slot = weight.slot
        if slot.name in sigma:
            continue
        if (one := rule.sigma(engine.shown(weight), slot.context)) is not None:
            sigma[slot.name] = sigmas.spread(one.cpu(), slot.context.shape, slot.padding_row)
    return _empty() | {
        "rule": rule.describe() | {"merge_lora": engine.selection.merge_lora},
        "seed": clock.seed,
        "epoch": clock.epochs if clock.epochs % 1 else int(clock.epochs),
        "sigma": sigma,
        "state": {name: own for name, own in state.items() if own},
        "perturbed": [slot.name for slot in engine.active_slots()],
        "untrained": [name for name, own in state.items() if not own and name not in sigma],
        "early": [slot.name for slot in slots if slot.context.early],
    }


def _saved_names(slots: list[Slot], saved: Mapping[str, Any]) -> dict[Slot, str]:
    """Return the name under which each parameter was saved, if all of them fit."""
    by_name, sigma = {name: slot for slot in slots for name in slot.names}, saved["sigma"]
    advice = "load it with the model, include and exclude that it was made with"
    found: dict[Slot, str] = {}
    for name in [*sigma, *saved["state"], *saved["untrained"]]:
        if name not in by_name:
            raise RefusalError(f"The saved σ has {name!r}, which is not selected here; {advice}.")
        parameter = by_name[name].parameter
        if name in sigma and not is_lazy(parameter) and sigma[name].shape != parameter.shape:
            raise RefusalError(
                f"The saved σ of {name!r} has shape {tuple(sigma[name].shape)}, but the parameter "
                f"has {tuple(parameter.shape)}; {advice}."
            )
        found[by_name[name]] = name
    without_sigma = saved["state"].keys() - sigma.keys() if sigma else set()
    for slot in slots:
        if slot not in found or found[slot] in without_sigma:
            raise RefusalError(f"The saved σ lacks the parameter {slot.name!r}; {advice}.")
    return found


def load(engine: Engine, saved: Mapping[str, Any]) -> None:
    """Change nothing unless all of `saved` fits."""
    slots, rule, clock = engine.select(), engine.rule, engine.clock
    names = _saved_names(slots, saved) if rule.uses("initial_state") or saved["state"] else {}
    early, perturbed = set(saved["early"]), set(saved["perturbed"] if rule.uses("deploy") else ())
    for slot, name in names.items():
        own = dict(saved["state"].get(name, {}))
        if name in saved["sigma"] and (rule.reach != "rms" or saved["sigma"][name].dim() < 2):
            own["sigma"] = saved["sigma"][name]
        slot.context.early = name in early
        slot.context.state = {
            key: value.clone(memory_format=torch.contiguous_format) for key, value in own.items()
        }
        slot.started, slot.on_shards = bool(own), False
    for slot in slots:
        slot.was_rounded |= slot.name in perturbed
    clock.seed, clock.epochs = saved["seed"], saved["epoch"]
