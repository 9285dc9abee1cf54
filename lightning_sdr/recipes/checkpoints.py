"""Writing files so that a kill at any moment leaves the old one or the new one, whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from typing_extensions import override

from lightning_sdr.recipes.errors import writing_to


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a sibling file that takes the place of `path` once it is on the disk."""
    sibling = path.with_name(f".{path.name}.partial")
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with sibling.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            sibling.replace(path)
        finally:
            sibling.unlink(missing_ok=True)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the temporary folder, and so copies across file systems."""

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as stream:
            torch.save(checkpoint, stream)
