"""The layers of `peft`'s LoRA, for training at the weights that merging will give."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import is_a
from lightning_sdr.noise.model import shards


def adapters(model: nn.Module) -> tuple[dict[int, nn.Module], set[int]]:
    """Return each LoRA layer by the id of its base weight, and the ids of the adapters' own."""
    layers: dict[int, nn.Module] = {}
    own: set[int] = set()
    tied = [id(p) for _, p in model.named_parameters(remove_duplicate=False)]
    layer: Any
    for path, layer in model.named_modules():
        if is_a(layer, "LoraLayer"):
            base = layer.get_base_layer()
            weight = getattr(base, "weight", None)
            variant = getattr(layer, "lora_variant", None) or any(
                getattr(layer, "use_dora", {}).values()
            )
            if variant or tied.count(id(weight)) != 1:
                raise RefusalError(
                    f"merge_lora needs plain LoRA on a weight of its own, but {path!r} is a "
                    "variant such as DoRA, is tied, or has no `weight`; leave it out of "
                    "target_modules."
                )
            layers[id(weight)] = layer
            own |= set(map(id, layer.parameters())) - set(map(id, base.parameters()))
    return layers, own


def adding(layer: Any) -> list[str]:
    """Name the adapters that add to the layer's base as things stand."""
    names = [] if layer.merged or layer.disable_adapters else layer.active_adapters
    return [name for name in names if name in layer.lora_A or name in layer.lora_embedding_A]


def delta(layer: Any) -> Tensor:
    """Return the whole ΔW that the layer adds to its base as things stand."""
    weight = layer.get_base_layer().weight
    with torch.autocast(weight.device.type, enabled=False):
        parts = [shards.gathered(layer.get_delta_weight(name)) for name in adding(layer)]
    return sum(parts, torch.zeros((), dtype=weight.dtype, device=weight.device))
