"""After a run for `Rounding`, the model holds the rounded weights and μ waits on the CPU."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_sdr.noise.context import Clock
from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import untracked
from lightning_sdr.noise.model.selection import all_parameters
from lightning_sdr.noise.weight import Weight, same


@untracked()
def exact_weights(engine: Engine) -> dict[str, Tensor]:
    """Return a whole copy of each μ, by name."""
    engine.refresh()
    means = {w: w.unwrapped(w.mean) if engine.holds(w) else w.values() for w in engine.weights}
    return {
        weight.context.name: shards.whole_copy(shards.sharded_like(mean, weight.slot.parameter))
        for weight, mean in means.items()
    }


@untracked()
def load_exact(model: nn.Module, exact: Mapping[str, Tensor]) -> None:
    """Copy those weights into a model that has just been loaded from the same checkpoint."""
    for slot in all_parameters(model, Clock(0)) if exact else ():
        if slot.name in exact and exact[slot.name].shape == slot.context.shape:
            part = shards.shard_of(exact[slot.name], slot.parameter)
            shards.local(slot.parameter).copy_(part)


@untracked()
def ship(engine: Engine, only: Collection[str] | None = None) -> None:
    """Leave the deployed values in the weights, or in those with these names."""
    try:
        engine.deploy()
        for weight in engine.weights:
            if only is not None and weight.context.name not in only:
                weight.put_back()
    except BaseException:
        engine.restore()
        raise
    engine.commit()


@untracked()
def unship(engine: Engine, exact: Mapping[str, Tensor]) -> set[str]:
    """Put μ back in each weight that still holds what it rounds to, and name those.

    Any other has been loaded or changed since, and so is the user's.
    """
    engine.refresh()
    names = set()
    for weight in engine.weights:
        mean = exact.get(weight.context.name)
        if mean is not None and mean.shape == weight.context.shape:
            part = shards.shard_of(mean, weight.slot.parameter)
            if _rounds_to_what_it_holds(weight, part):
                weight.live().copy_(part)
                names.add(weight.context.name)
    return names


def _rounds_to_what_it_holds(weight: Weight, mean: Tensor) -> bool:
    # Rounded apart from the model, in its own dtype: the model may have been cast since.
    own = shards.sharded_like(mean.to(weight.mean.device, copy=True), weight.slot.parameter)
    twin = Weight(replace(weight.slot, parameter=nn.Parameter(own, False)), weight.rule)
    twin.deploy()
    rounded, held = twin.values().to(weight.mean.dtype), weight.values()
    if weight.slot.adapter is None or not held.numel():
        return same(rounded, held)
    # ΔW is a product, whose last bits depend on the device, and these decide a few levels.
    return bool(torch.isclose(rounded, held, 1e-4, 1e-6).float().mean() > 0.99)


@untracked()
def warn_unless_stable(engine: Engine) -> None:
    """Only their values tell a new callback that weights are rounded already."""
    if engine.rule.describe().get("grid", {}).get("bits"):  # The built-in grids are recognised.
        return
    engine.refresh()
    # A list, as under FSDP2 every process must round every weight.
    stable = [_rounds_to_what_it_holds(weight, weight.values()) for weight in engine.weights]
    if not all(stable):
        shards.warn_once(
            "The rule changes weights that it has rounded already. To evaluate a saved model with "
            "a new callback, pass ckpt_path; after load_from_checkpoint, leave the callback out."
        )
