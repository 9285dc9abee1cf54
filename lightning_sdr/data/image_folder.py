"""A user's own folders of images, decoded once into memory."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_choice
from lightning_sdr.data.cache import Decoded, cached
from lightning_sdr.data.decode import open_image
from lightning_sdr.data.folders import find_classes, list_images
from lightning_sdr.data.images import Examples
from lightning_sdr.data.in_memory import InMemoryDataModule


class ImageFolderDataModule(InMemoryDataModule):
    """Images in `train/<class>/`, with `test/`, `val/` or both; 32×32 unless `image_size` is given.

    Args:
        root: The folder that holds `train/`.
        in_channels: 3 for colour, 1 for grey.
    """

    _default_size = 32

    def __init__(self, *, root: str, in_channels: int = 3, **options: Any) -> None:
        super().__init__(root=root, **options)
        check_choice("in_channels", in_channels, (1, 3))
        self.in_channels = int(in_channels)
        self.classes = find_classes(self.root)

    @property
    @override
    def num_classes(self) -> int:
        return len(self.classes)

    @override
    def _read(self) -> Decoded:
        listing = list_images(self.root, self.classes)
        return cached(
            (self.image_size, self.in_channels, *self.classes),
            (path for split in listing.values() for path in split.images),
            lambda: {
                name: Examples(self._decode(split.images), split.labels)
                for name, split in listing.items()
            },
        )

    def _decode(self, paths: tuple[str, ...]) -> Tensor:
        square = (self.image_size, self.image_size)
        pixels = np.empty((len(paths), self.in_channels, *square), dtype=np.uint8)
        for row, path in zip(pixels, paths, strict=True):
            image = open_image(path, self.in_channels)
            if image.size != square:
                image = ImageOps.fit(image, square, Image.Resampling.BILINEAR)
            row[:] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return torch.from_numpy(pixels)
