"""Which of fit, validate, test and predict a model and its data can do."""

import math
from collections.abc import Mapping

from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from lightning_sdr._errors import RefusalError
from lightning_sdr.cli.failures import DIVERGED
from lightning_sdr.data.images import ImageDataModule
from lightning_sdr.recipes import Run

_HOOKS = {
    "fit": ("train_dataloader", "training_step"),
    "validate": ("val_dataloader", "validation_step"),
    "test": ("test_dataloader", "test_step"),
    "predict": ("predict_dataloader", None),
}


def has_stage(run: Run, command: str) -> bool:
    loader, step = _HOOKS[command]
    has_data = any(is_overridden(loader, owner) for owner in (run.data, run.model))
    return has_data and (step is None or is_overridden(step, run.model))


def note_on_test_data(run: Run) -> str | None:
    return run.data.test_note if isinstance(run.data, ImageDataModule) else None


def check_not_diverged(run: Run, metrics: Mapping[str, float]) -> None:
    """Fail the command if its scores mean nothing. A metric other than a loss may well be NaN."""
    broken = [name for name in metrics if name.endswith("loss") and math.isnan(metrics[name])]
    if run.trainer.world_size == 1:  # Otherwise a process may hold only a share of the weights.
        plain = [pair for pair in run.model.named_parameters() if type(pair[1]) is nn.Parameter]
        broken += [name for name, weight in plain if weight.isnan().any()]
    if broken:
        raise RefusalError(f"{broken[0]} is NaN; {DIVERGED}")
