"""Checks on the arguments that every image network takes."""

from lightning_sdr._checks import check_integer, check_number


def check_network_arguments(
    num_classes: int, in_channels: int, image_size: int, dropout: float, *, smallest_image: int
) -> None:
    check_integer("num_classes", num_classes, 2)
    check_integer("in_channels", in_channels, 1)
    check_integer("image_size", image_size, smallest_image)
    check_number("dropout", dropout, 0, 1)
