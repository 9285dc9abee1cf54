"""Merges LoRA adapters, so that the weights which training rounded can be shipped."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.lora import adapters, adding, delta


@contextmanager
def merged(model: nn.Module, wanted: bool, *, keep: bool) -> Iterator[list[Any]]:
    """If `wanted`, move each LoRA layer's ΔW into its base, and yield those layers.

    Their adapters then add exactly 0, so a later merge changes nothing. All is undone after an
    error, and also otherwise unless `keep`.
    """
    layers: list[Any] = list(filter(adding, adapters(model)[0].values())) if wanted else []
    with ExitStack() as undo:
        with torch.no_grad():
            for layer in layers:
                weight, change = layer.get_base_layer().weight, delta(layer)
                ups = [
                    layer.lora_B[name].weight
                    if name in layer.lora_B
                    else layer.lora_embedding_B[name]
                    for name in adding(layer)
                ]
                for part in (shards.local(tensor.detach()) for tensor in (weight, *ups)):
                    undo.callback(part.copy_, part.to("cpu", copy=True))
                shards.local(weight).add_(shards.shard_of(change.expand(weight.shape), weight))
                for up in ups:
                    shards.local(up).zero_()
        yield layers
        if keep:
            undo.pop_all()
