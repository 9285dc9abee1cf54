"""Keeps the last decoded set, so that a comparison's many runs decode it once."""

import os
from collections.abc import Callable, Hashable, Iterable

from torch import Tensor

from lightning_sdr.data.images import Examples

Decoded = dict[str, Examples[Tensor]]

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
