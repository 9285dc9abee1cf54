"""Which of fit, validate, test and predict a model and its data can do."""

from lightning.pytorch.utilities.model_helpers import is_overridden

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
