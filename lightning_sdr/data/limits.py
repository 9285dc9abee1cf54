"""Sizes past which a setting is a mistake, refused before time or memory is spent on it."""

from lightning_sdr._errors import RefusalError

MAX_IMAGE_SIZE = 4096
MAX_GIB_IN_MEMORY = 32
MAX_BATCH_SIZE = 1_000_000_000
MAX_WORKERS = 256
MAX_FEATURES = 2**31 - 1


def check_fits_in_memory(count: int, in_channels: int, image_size: int) -> None:
    gib = count * in_channels * image_size**2 / 2**30
    if gib > MAX_GIB_IN_MEMORY:
        raise RefusalError(
            f"At image_size {image_size}, {count:,} images take {gib:,.0f} GiB, above the limit of "
            f"{MAX_GIB_IN_MEMORY}; lower it, or stream folders with ImageNetDataModule."
        )
