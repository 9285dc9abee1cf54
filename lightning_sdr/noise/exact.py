"""After a run for `Rounding`, the model holds the rounded weights and μ waits on the CPU."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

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
        if slot.name in exact and not is_lazy(slot.parameter):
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
    weight.keep()
    try:
        weight.live().copy_(mean)
        weight.deploy()
        rounded, held = weight.values(), weight.unwrapped(weight.mean)
        # An adapter's ΔW is a product, whose last bits depend on the device.
        near = weight.slot.adapter is not None and torch.allclose(rounded, held, 1e-4, 1e-6)
        return near or same(rounded, held)
    finally:
        weight.put_back()
