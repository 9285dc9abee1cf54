"""Sizes past which a setting is a mistake, refused before time or memory is spent on it."""

import math
import os
from contextlib import suppress
from pathlib import Path

from lightning_sdr._errors import RefusalError

MAX_IMAGE_SIZE = 4096
MAX_GIB_IN_MEMORY = 32
MAX_BATCH_SIZE = 1_000_000_000
MAX_WORKERS = 256
MAX_FEATURES = 2**31 - 1


def _memory_size() -> float:
    """Return the bytes of the machine or its container. Windows refuses an allocation itself."""
    if not hasattr(os, "sysconf"):
        return math.inf
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(sizes)


def check_memory(size: float, what: str, remedy: str) -> None:
    if size > (memory := _memory_size()):
        raise RefusalError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, but this machine has "
            f"{memory / 2**30:,.1f}; {remedy}."
        )


def check_fits_in_memory(count: int, in_channels: int, image_size: int) -> None:
    size = count * in_channels * image_size**2
    remedy = "lower it, or stream folders with ImageNetDataModule"
    if size > MAX_GIB_IN_MEMORY * 2**30:
        raise RefusalError(
            f"At image_size {image_size}, {count:,} images take {size / 2**30:,.0f} GiB, above the "
            f"limit of {MAX_GIB_IN_MEMORY}; {remedy}."
        )
    check_memory(size, f"At image_size {image_size}, the data", remedy)
