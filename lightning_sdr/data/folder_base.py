"""What the two DataModules that read folders share."""

import math

from typing_extensions import override

from lightning_sdr._checks import check_integer
from lightning_sdr.data.backbones import find_backbone
from lightning_sdr.data.decode import Framing
from lightning_sdr.data.examples import Images
from lightning_sdr.data.folders import find_layout
from lightning_sdr.data.images import ImageDataModule
from lightning_sdr.data.normalization import channel_normalizer


class FolderDataModule(ImageDataModule[Images]):
    def _open_folder(self, backbone: str | None, bit_depth: int | None) -> None:
        if bit_depth is not None:
            self.bit_depth = check_integer("bit_depth", bit_depth, 8, 16)
        if backbone is not None:
            own = find_backbone(backbone)
            size = self._given_size or own.image_size
            scaled = math.floor(size / own.crop_share)
            fill = tuple(round(255 * mean) for mean in own.mean if own.crop_mode == "border")
            self._framing = Framing(size, scaled, own.interpolation, own.crop_mode, fill)
            self._normalizer = channel_normalizer(own.mean, own.std, self.in_channels, backbone)
        self._layout = find_layout(self.root)
        self.classes = self._layout.classes
        self.test_note = self._layout.test_note
        self.has_test_set = "test" in self._layout.folders

    @property
    @override
    def num_classes(self) -> int:
        return len(self.classes)
