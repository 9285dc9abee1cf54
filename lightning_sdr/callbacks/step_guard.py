"""Ends a draw wherever a step can end, before any other callback looks at the weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sdr.callbacks.base import PortableCallback

BeforeStep = Callable[[int, float | Tensor], None]
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepGuard(PortableCallback):
    """Stands first among the Trainer's callbacks while it trains.

    The SDR callback keeps the place that the user gave it. An averaging callback ahead of that
    would read the draw after a skipped batch, or one in which only some optimisers stepped.

    Args:
        restore: Puts all of μ back.
        before_step: Called once a step with the optimiser's index and the gradients' scale.
    """

    def __init__(
        self, trainer: Trainer, restore: Callable[[], None], before_step: BeforeStep
    ) -> None:
        self._trainer = trainer
        self._restore = restore
        self._before_step = before_step
        self._stepping: set[int] = set()
        self._handles = []
        if not trainer.lightning_module.automatic_optimization:
            # A raw optimiser fires none of Lightning's hooks.
            for index, optimizer in enumerate(trainer.optimizers):
                self._handles += [
                    optimizer.register_step_pre_hook(partial(self._on_raw_step, index)),
                    optimizer.register_step_post_hook(partial(self._on_raw_step_end, index)),
                ]
        # A new list, as the Trainer is looping over the old one.
        trainer.callbacks = [self, *trainer.callbacks]  # type: ignore[attr-defined]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        others = [callback for callback in callbacks if callback is not self]
        self._trainer.callbacks = others  # type: ignore[attr-defined]

    def _step_once(self, index: int, optimizer: Optimizer) -> None:
        if index not in self._stepping:
            self._stepping.add(index)
            # GradScaler leaves the scale here for a fused optimiser.
            scale = getattr(optimizer, "grad_scale", None)
            self._before_step(index, 1.0 if scale is None else scale)

    def _on_raw_step(
        self, index: int, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._step_once(index, optimizer)
            return None

        def closure_at_the_draw() -> Any:
            loss = closure()
            self._step_once(index, optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_at_the_draw, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_at_the_draw}

    def _on_raw_step_end(self, index: int, *_: object) -> None:
        self._stepping.discard(index)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Manual optimisation may backpropagate through the same draw again.
        if pl_module.automatic_optimization:
            self._restore()

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        index = 0 if pl_module.automatic_optimization else trainer.optimizers.index(optimizer)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale: float | Tensor = 1.0
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            # Lightning leaves a fused optimiser's gradients scaled. get_scale() would synchronise.
            scale = scaler.scale(torch.ones((), dtype=torch.float32, device=pl_module.device))
        self._stepping.add(index)
        self._before_step(index, scale)

    def _end_step(self, *_: Any, **__: Any) -> None:
        self._stepping.clear()
        self._restore()

    on_train_batch_start = on_train_batch_end = on_validation_start = _end_step
    on_train_epoch_end = on_train_end = on_exception = _end_step
