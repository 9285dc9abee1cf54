"""The files of the runs that all comparisons with one output folder share."""

import shutil
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from lightning_sdr._output import writing
from lightning_sdr.experiments.records import RUN, FinishedRun
from lightning_sdr.experiments.run_spec import digest

Weights = dict[str, Any]


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        for block in iter(partial(stream.read, 2**22), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


@dataclass(frozen=True)
class RunFolder:
    """Holds run.json and weights.pt, and in `scratch` whatever only an unfinished run needs."""

    path: Path

    @property
    def scratch(self) -> Path:
        return self.path / "scratch"

    def locked(self) -> FileLock:
        """Another comparison may be at the same run. The lock ends with its process."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / "lock")

    def read(self) -> FinishedRun | None:
        path = self.path / "run.json"
        return RUN.read(path) if path.exists() else None

    def write(self, finished: FinishedRun) -> None:
        RUN.write(self.path / "run.json", finished)

    def _files(self, name: str) -> list[Path]:
        return [self.scratch / f"{digest(name)}.pt", *[self.path / "weights.pt"] * (name == "last")]

    def save_weights(self, name: str, weights: Weights, keep: bool) -> int:
        """Store the weights, in `scratch` unless they are the last and to be kept."""
        path = self._files(name)[-1 if keep else 0]
        with writing(path, replace=True) as stream:
            torch.save({name: weights}, stream)
        return _checksum(path)

    def load_weights(self, name: str, checksum: int) -> Weights | None:
        """Return None if they were not kept, or are no longer as they were written."""
        for path in self._files(name):
            if path.is_file() and _checksum(path) == checksum:
                weights: Weights = torch.load(path, weights_only=True)[name]
                return weights
        return None

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def size(self) -> int:
        files = (self.path / "run.json", self.path / "weights.pt")
        return sum(file.stat().st_size for file in files if file.exists())
