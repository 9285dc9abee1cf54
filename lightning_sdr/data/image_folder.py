"""A user's own folders of images, decoded once into memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_choice
from lightning_sdr.data.cache import Decoded, cached
from lightning_sdr.data.decode import BITS_USED, open_image
from lightning_sdr.data.examples import Examples
from lightning_sdr.data.folder_base import FolderDataModule
from lightning_sdr.data.folders import Listing, list_images
from lightning_sdr.data.in_memory import InMemoryDataModule
from lightning_sdr.data.limits import check_fits_in_memory


class ImageFolderDataModule(InMemoryDataModule, FolderDataModule[Tensor]):
    """Images in `train/<class>/`, with `test/`, `val/` or both; 32×32 unless `image_size` is given.

    The splits may also be called `training`, `valid`, `validation` or `testing`, in any case. A
    `test/` without class folders counts as absent, and other folders of images are named in a
    warning. Hidden files and files of other kinds are passed over. An unreadable image, a broken
    link, an empty training class or a class that `train/` lacks is an error.

    PNG, JPEG, BMP, GIF, TIFF, WebP and Netpbm files are read; AVIF and HEIC need a Pillow that
    reads them. Images are turned upright, laid on white where transparent, and cropped to the
    centre.

    Args:
        root: The folder that holds `train/`.
        in_channels: 3 for colour, 1 for grey.
        backbone: A timm model, whose crop, normalisation and default size are used.
        bit_depth: The bits that 16-bit files use; by default, the fewest of 8, 10, 12, 14 and 16
            that hold the set's brightest pixel. Set it if faulty pixels would mislead that. A
            brighter image is clipped, with a warning.
    """

    _default_size = 32
    _any_channels = True

    def __init__(
        self,
        *,
        root: str,
        in_channels: int = 3,
        backbone: str | None = None,
        bit_depth: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root=root, **options)
        check_choice("in_channels", in_channels, (1, 3))
        self.in_channels = int(in_channels)
        self._open_folder(backbone, bit_depth)

    @override
    def _read(self) -> dict[str, Examples[Tensor]]:
        listing = list_images(self._layout)
        paths = [path for split in listing.values() for path in split.images]
        check_fits_in_memory(len(paths), self.in_channels, self.image_size)
        settings = (self._framing, self.in_channels, self.bit_depth, *listing, *self.classes)
        decoded = cached(settings, paths, lambda: self._decode(listing, paths))
        self.bit_depth = decoded.bit_depth
        return decoded.splits

    def _decode(self, listing: Listing, paths: Sequence[str]) -> Decoded:
        shape = (len(paths), self.in_channels, self.image_size, self.image_size)
        pixels = torch.empty(shape, dtype=torch.uint8)

        def fill(row: int, bit_depth: int | None) -> int | None:
            image = open_image(paths[row], self.in_channels, bit_depth)
            pixels[row] = self._framing(image)
            used: int | None = image.info[BITS_USED]
            return used

        bits_used = [fill(row, self.bit_depth) for row in range(len(paths))]
        bit_depth = self.bit_depth or max(filter(None, bits_used), default=None)
        for row, used in enumerate(bits_used):
            # One white for the whole set, or a dark image would be brightened on its own.
            if self.bit_depth is None and used not in (None, bit_depth):
                fill(row, bit_depth)
        parts = zip(listing.items(), pixels.split(list(map(len, listing.values()))), strict=True)
        splits = {name: Examples(images, split.labels) for (name, split), images in parts}
        return Decoded(splits, self.classes, bit_depth)
