"""BatchNorm's running statistics, measured again at the weights as they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError


def running_norms(model: nn.Module) -> list[_NormBase]:
    """Return the normalisation layers that keep running statistics."""
    return [m for m in model.modules() if isinstance(m, _NormBase) and m.track_running_stats]


@contextmanager
def remeasuring(layers: Sequence[_NormBase]) -> Iterator[None]:
    """Make the statistics of `layers` the plain average over the forward passes inside.

    A layer that never runs keeps its old ones, and after an error all do.
    """
    before = [(m.training, m.momentum, [b.clone() for b in m.buffers(False)]) for m in layers]
    passes = dict.fromkeys(layers, 0)

    def average(layer: _NormBase, _: object) -> None:
        # Not `momentum=None`, which InstanceNorm takes for 0.
        if layer.training:
            passes[layer] += 1
            layer.momentum = 1 / passes[layer]

    handles = [layer.train().register_forward_pre_hook(average) for layer in layers]
    try:
        yield
    except BaseException:
        passes = dict.fromkeys(layers, 0)
        raise
    finally:
        for layer, handle, (training, momentum, old) in zip(layers, handles, before, strict=True):
            handle.remove()
            layer.training, layer.momentum = training, momentum
            for buffer, value in zip(layer.buffers(False), old, strict=True):
                if not passes[layer] or buffer is layer.num_batches_tracked:
                    buffer.data.copy_(value)


def refresh_batch_norm(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Callable[[Any], object] | None = None,
    max_batches: int = 100,
) -> None:
    """Measure BatchNorm's running statistics again, with dropout off and no gradients.

    Layers that are frozen in evaluation mode inside a model in training mode are left alone.

    Args:
        model: Its modes are the same afterwards.
        batches: Training batches, such as a DataLoader.
        forward: Runs the model on one batch. By default the model gets the batch, or its first
            item, on the model's device.
        max_batches: How many batches to average over, at most.
    """
    check_integer("max_batches", max_batches, 1)
    layers = [layer for layer in running_norms(model) if layer.training or not model.training]
    if not layers:
        return
    device = next(layers[0].buffers()).device

    def on_first_item(batch: Any) -> object:
        inputs = batch[0] if isinstance(batch, list | tuple) else batch
        return model(inputs.to(device) if isinstance(inputs, Tensor) else inputs)

    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), remeasuring(layers):
            count = 0
            for batch in islice(batches, max_batches):
                (forward or on_first_item)(batch)
                count += 1
            if not count:
                raise RefusalError(
                    "batches is empty; give a loader that has training batches left."
                )
    finally:
        for module, training in modes.items():
            module.training = training
