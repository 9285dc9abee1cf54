"""Opens an image file the way a viewer shows it."""

import numpy as np
from PIL import Image, ImageOps


def open_image(path: str, channels: int) -> Image.Image:
    """Return the image upright, on white where it is transparent, with 1 or 3 8-bit channels."""
    try:
        with Image.open(path) as file:
            file.load()
            ImageOps.exif_transpose(file, in_place=True)
            return _flattened(file).convert("L" if channels == 1 else "RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"Cannot read the image {path} ({error}); replace or remove it."
        ) from error


def _flattened(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip 16-bit grey to white.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
