"""A rule's figures, sent straight to the loggers so that they stay out of the module's results."""

from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_sdr.callbacks.internals import logger_step
from lightning_sdr.noise.model import shards


def log_figures(trainer: Trainer, prefix: str, figures: Mapping[str, float]) -> None:
    metrics = {f"{prefix}/{key}": value for key, value in figures.items()}
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=logger_step(trainer))
    trainer.callback_metrics.update({key: torch.tensor(value) for key, value in metrics.items()})


def log_histograms(trainer: Trainer, prefix: str, sigma: Mapping[str, Tensor]) -> None:
    """Send each σ to TensorBoard; under FSDP2, the first process's shard of it."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        writer = getattr(logger, "experiment", None)
        if writer is not None and hasattr(writer, "add_histogram"):
            for name, values in sigma.items():
                tag = f"{prefix}/sigma/{name}"
                writer.add_histogram(tag, shards.local(values), logger_step(trainer))
