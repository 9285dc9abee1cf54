"""Checkpoints that a kill at any moment leaves whole, and that load without running code."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from typing_extensions import override

from lightning_sdr._output import writing
from lightning_sdr._versions import is_older


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the temporary folder, and so copies across file systems."""

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with writing(Path(path), replace=True) as stream:
            torch.save(checkpoint, stream)


def safe_loading(trainer: Trainer) -> dict[str, Any]:
    """Return the options with which `trainer.fit` or `test` loads with `weights_only=True`."""
    if not is_older("lightning", "2.6"):
        return {"weights_only": True}
    # Older releases have no such option, and would unpickle anything.
    if isinstance(reader := trainer.strategy.checkpoint_io, TorchCheckpointIO):
        vars(reader)["load_checkpoint"] = partial(_load, map_location="cpu", weights_only=True)
    return {}
