"""What one-example SGD cannot work with, refused with the reason."""

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import SGD

from lightning_sdr._errors import RefusalError
from lightning_sdr.callbacks.evolutional_dropout import EvolutionalDropoutCallback
from lightning_sdr.callbacks.internals import callbacks_of
from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback


def check_trainer(trainer: Trainer) -> None:
    if trainer.world_size > 1 or trainer.strategy.root_device.type != "cpu":
        raise RefusalError(
            "LitLogisticRegression takes its steps one after another on one CPU core; "
            "use accelerator='cpu' and devices=1."
        )
    if trainer.precision not in ("32-true", "64-true"):
        raise RefusalError(
            "LitLogisticRegression computes in float64, so precision must be '32-true' or "
            f"'64-true', got {trainer.precision!r}."
        )
    if trainer.accumulate_grad_batches != 1 or trainer.gradient_clip_val:
        raise RefusalError(
            "LitLogisticRegression makes no gradients to accumulate or clip; "
            "leave accumulate_grad_batches and gradient_clip_val unset."
        )
    for callback in callbacks_of(trainer):
        if isinstance(callback, WeightNoiseCallback | EvolutionalDropoutCallback):
            raise RefusalError(
                f"{type(callback).__name__} cannot reach the one-example steps of "
                "LitLogisticRegression; use its dropout and dropout_kind arguments instead."
            )


def step_size(trainer: Trainer) -> float:
    """Return the optimiser's current rate, so that a scheduler works."""
    optimizer = trainer.optimizers[0]
    group = optimizer.param_groups[0]
    if type(optimizer) is not SGD or group["momentum"] or group["weight_decay"]:
        raise RefusalError(
            "LitLogisticRegression takes plain SGD steps, so it cannot use momentum, weight decay "
            "or another optimiser."
        )
    return float(group["lr"])


def checked_labels(batch: tuple[Tensor, Tensor]) -> Tensor:
    features, labels = batch
    if labels.shape != features.shape[:1] or not ((labels == 0) | (labels == 1)).all():
        raise RefusalError(
            f"labels must be one 0 or 1 for each of the {len(features)} rows, got shape "
            f"{tuple(labels.shape)} with values {labels.unique()[:5].tolist()}."
        )
    return labels.double()
