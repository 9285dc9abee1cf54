"""Opens an image file the way a viewer shows it, and frames it for a network."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode, functional

from lightning_sdr._errors import RefusalError
from lightning_sdr.data.notices import notify

# In an opened image's `info`: the bits that a 16-bit file's values need, or else None.
BITS_USED = "bits_used"
_SENSOR_DEPTHS = (8, 10, 12, 14, 16)


@dataclass(frozen=True)
class Framing:
    """Scale the shorter side to `shorter_side`, then crop the centre to `image_size`.

    Without a `shorter_side`, the largest central square is cut out first and then scaled.

    Attributes:
        crop_mode: As in timm. "squash" scales both sides to `shorter_side`. "border" scales the
            longer side to it, and pads with the colour `fill`.
    """

    image_size: int
    shorter_side: int | None = None
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    fill: tuple[int, ...] = ()

    def __call__(self, image: Image.Image) -> Tensor:
        """Return uint8 (C, H, W) pixels."""
        square = (self.image_size, self.image_size)
        if self.shorter_side is not None:
            image = functional.center_crop(self._scaled(image, self.shorter_side), square)
        elif image.size != square:
            image = ImageOps.fit(image, square, Image.Resampling[self.interpolation.upper()])
        return torch.from_numpy(np.atleast_3d(np.array(image)).transpose(2, 0, 1))

    def _scaled(self, image: Image.Image, side: int) -> Any:
        how = InterpolationMode(self.interpolation)
        if self.crop_mode != "border":
            return functional.resize(image, [side] * (2 if self.crop_mode == "squash" else 1), how)
        width, height = (max(1, round(own / (max(image.size) / side))) for own in image.size)
        across, down = (max(0, self.image_size - own) for own in (width, height))
        margins = [across // 2, down // 2, (across + 1) // 2, (down + 1) // 2]
        return functional.pad(functional.resize(image, [height, width], how), margins, self.fill)


def open_image(path: str, channels: int, bit_depth: int | None = None) -> Image.Image:
    """Return the image upright, on white where it is transparent, with 1 or 3 8-bit channels.

    White in a 16-bit file is the top of `bit_depth` bits, by default of those that it uses.
    """
    try:
        with Image.open(path) as file:
            deep_colour = any(re.search(r"'RGB[AX]?;16[BLN]'", repr(t.args)) for t in file.tile)
            image, used = _upright(file), None
            if image.mode == "F":
                raise RefusalError("floating-point pixels have no fixed range")
            if deep_colour or image.mode.startswith("I"):
                values = _deep_colour(path, image) if deep_colour else np.asarray(image)
                used = next((bits for bits in _SENSOR_DEPTHS if values.max() < 2**bits), 16)
                image = _eight_bits(values, bit_depth or used, image)
            image = _on_white(image).convert("L" if channels == 1 else "RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RefusalError(
            f"Cannot read the image {path} ({error}); replace or remove it."
        ) from error
    if used and bit_depth and values.max() >= 2**bit_depth:
        notify(f"{path} uses {used} bits, but bit_depth is {bit_depth}: its highlights are lost.")
    image.info[BITS_USED] = used
    return image


def _upright(file: Image.Image) -> Image.Image:
    file.load()
    ImageOps.exif_transpose(file, in_place=True)
    return file


def _deep_colour(path: str, high_bytes: Image.Image) -> NDArray[Any]:
    """Pillow keeps each colour's high byte. Told the other byte order, it gives the low one."""

    def swapped(raw_mode: str) -> str:
        return raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")

    with Image.open(path) as file:
        for index, tile in enumerate(file.tile):
            args: Any = tile.args
            args = swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:])
            file.tile[index] = tile._replace(args=args)
        low_bytes = np.asarray(_upright(file))
    values: NDArray[Any] = np.asarray(high_bytes, dtype=np.uint16) << 8 | low_bytes
    return values[..., :3]


def _eight_bits(values: NDArray[Any], bit_depth: int, original: Image.Image) -> Image.Image:
    # Pillow's own conversion would clip 16-bit grey to white.
    image = Image.fromarray((values >> (bit_depth - 8)).clip(0, 255).astype(np.uint8))
    if original.mode == "RGBA":
        image.putalpha(original.getchannel("A"))
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
