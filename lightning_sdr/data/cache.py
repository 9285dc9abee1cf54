"""Keeps the last decoded set, so that a comparison's many runs decode it once."""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from torch import Tensor

from lightning_sdr.data.examples import Examples


@dataclass(frozen=True)
class Decoded:
    """The splits, and what only reading them tells."""

    splits: dict[str, Examples[Tensor]]
    classes: list[str]
    bit_depth: int | None = None


_last: dict[Hashable, Decoded] = {}


def _fingerprint(path: str) -> tuple[str, int, int, int, int]:
    status = os.stat(path)  # noqa: PTH116 (building a Path for each file would take longer)
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached(settings: Hashable, paths: Iterable[str], decode: Callable[[], Decoded]) -> Decoded:
    """Return `decode()`, or its last result if the settings and the files are as they were."""
    key = settings, tuple(map(_fingerprint, paths))
    if key not in _last:
        _last.clear()
        _last[key] = decode()
    return _last[key]
