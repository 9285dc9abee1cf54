"""Lasting noise widens BatchNorm's running statistics, so they are measured again at μ."""

import inspect
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader, rank_zero_warn
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_sdr._seeding import seeded_global_generator
from lightning_sdr.callbacks.base import is_a

_BATCHES = 50


class _AllMeasured(BaseException):
    """Leaves `training_step` behind its last BatchNorm layer, before it logs or counts."""


def is_last_step(trainer: Trainer, batch_index: int) -> bool:
    if 0 <= trainer.max_steps <= trainer.global_step:
        return True
    last_batch = trainer.is_last_batch or batch_index + 1 == trainer.num_training_batches
    return last_batch and trainer.current_epoch + 1 == trainer.max_epochs


def _replay(trainer: Trainer, module: LightningModule, layers: list[_BatchNorm]) -> None:
    # swa_utils.update_bn would call forward(batch[0]), and so miss what training_step does first.
    waiting: set[int] = set()

    def tick(layer: _BatchNorm, *_: Any) -> None:
        waiting.discard(id(layer))
        if not waiting:
            raise _AllMeasured

    arity = len(inspect.signature(module.training_step).parameters)
    handles = [layer.register_forward_hook(tick) for layer in layers]
    try:
        batches = CombinedLoader(trainer.train_dataloader, "max_size_cycle")
        count = int(min(_BATCHES, trainer.num_training_batches))
        for index, (batch, _, _) in enumerate(islice(batches, count)):
            batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            batch = trainer.strategy.batch_to_device(batch)
            waiting.update(map(id, layers))
            with trainer.precision_plugin.train_step_context(), suppress(_AllMeasured):
                module.training_step(*(batch, index)[:arity])
    finally:
        for handle in handles:
            handle.remove()


def refresh_batch_norm(trainer: Trainer, module: LightningModule, seed: int) -> None:
    """Measure the layers that are training on fresh batches. A failure changes nothing."""
    layers = [
        layer
        for layer in module.modules()
        if isinstance(layer, _BatchNorm) and layer.training and layer.num_batches_tracked
    ]
    if not layers:
        return
    before = [(layer.momentum, [b.clone() for b in layer.buffers(False)]) for layer in layers]
    finished = False
    try:
        if not module.automatic_optimization:
            raise NotImplementedError("manual optimisation may step inside training_step")
        if any(isinstance(child, FSDPModule) for child in module.modules()):
            raise NotImplementedError("FSDP2 cannot leave a forward pass early")
        if any(is_a(callback, "WeightAveraging") for callback in trainer.callbacks):  # type: ignore[attr-defined]
            raise NotImplementedError("weight averaging replaces them with its own")
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum = None
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            seeded_global_generator(seed, module.device),
        ):
            _replay(trainer, module, layers)
        finished = True
    except Exception as error:
        rank_zero_warn(
            f"BatchNorm's statistics still include SDR's noise ({error}); run "
            "torch.optim.swa_utils.update_bn on the trained model."
        )
    finally:
        for layer, (momentum, buffers) in zip(layers, before, strict=True):
            layer.momentum = momentum
            measured = finished and bool(layer.num_batches_tracked)
            for buffer, old in zip(layer.buffers(False), buffers, strict=True):
                if not measured or buffer is layer.num_batches_tracked:
                    buffer.copy_(old)
