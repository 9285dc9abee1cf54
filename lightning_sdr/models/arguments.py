"""Checks on the arguments that every image network takes, and the limits of their sizes."""

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.data.limits import MAX_IMAGE_SIZE, check_memory

MAX_DEPTH = 2000
MAX_WIDTH = 65_536
MAX_CLASSES = 1_000_000
MAX_WEIGHTS = 1_000_000_000


def check_network_arguments(
    num_classes: int, in_channels: int, image_size: int, dropout: float, *, smallest_image: int
) -> None:
    check_integer("num_classes", num_classes, 2, MAX_CLASSES)
    check_integer("in_channels", in_channels, 1, MAX_WIDTH)
    check_integer("image_size", image_size, smallest_image, MAX_IMAGE_SIZE)
    check_number("dropout", dropout, 0, 1)


def check_weight_count(count: float, settings: str) -> None:
    """Refuse sizes that are each allowed, but too large together. `count` may be an estimate."""
    if count > MAX_WEIGHTS:
        raise RefusalError(
            f"The network would have about {count:,.0f} weights, above the limit of "
            f"{MAX_WEIGHTS:,}; lower {settings}."
        )
    check_memory(4 * count, "The network", f"lower {settings}")
