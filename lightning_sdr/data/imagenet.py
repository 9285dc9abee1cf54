"""Large image sets, streamed from folders with ImageNet's standard transforms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer
from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.data.decode import BITS_USED, Framing, open_image
from lightning_sdr.data.examples import Batch, Examples
from lightning_sdr.data.folder_base import FolderDataModule
from lightning_sdr.data.folders import Listing, list_images
from lightning_sdr.data.limits import MAX_WORKERS
from lightning_sdr.data.normalization import Normalizer, fixed_normalizer

_CENTRE_CROP_SHARE = 224 / 256
_FILES_SAMPLED_FOR_DEPTH = 256


@dataclass
class _Batches(Dataset[Batch | ValueError]):
    """Item i is the i-th batch, as uint8."""

    examples: Examples[tuple[str, ...]]
    batches: Sequence[list[int]]
    transform: Callable[[Image.Image], Tensor]
    image_size: int
    bit_depth: int | None
    seed: int

    def __len__(self) -> int:
        return len(self.batches)

    @override
    def __getitem__(self, index: int) -> Batch | ValueError:
        indices = self.batches[index]
        images = torch.empty(len(indices), 3, self.image_size, self.image_size, dtype=torch.uint8)
        for row, example in zip(images, indices, strict=True):
            try:
                image = open_image(self.examples.images[example], 3, self.bit_depth)
            except ValueError as error:
                # Raised in a worker, its message would be buried in a traceback.
                return error
            # A seed for each image makes it the same whichever worker or process reads it.
            with seeded_global_generator(derive_seed(self.seed, example), torch.device("cpu")):
                row.copy_(self.transform(image))
        return images, self.examples.labels[indices]


def _sampled_bit_depth(paths: Sequence[str]) -> int | None:
    candidates = [path for path in paths if path.lower().endswith((".png", ".tif", ".tiff"))]
    sample = candidates[:: len(candidates) // _FILES_SAMPLED_FOR_DEPTH + 1]
    return max(filter(None, (open_image(path, 1).info[BITS_USED] for path in sample)), default=None)


class ImageNetDataModule(FolderDataModule[tuple[str, ...]]):
    """Images in `train/<class>/` and `val/<class>/`, read as needed; 224×224 by default.

    Evaluation scales the shorter side to 256/224 of `image_size`, and crops the centre.

    Args:
        root: The folder that holds `train/`.
        batch_size: Images in a batch, on each process.
        val_fraction: The share of the training images kept for validation; 0 turns it off.
        augment: Whether to take random resized crops and flip them; "crop" never flips.
        normalization: "imagenet" (ImageNet's channel statistics) or "unit" (0 to 1).
        num_workers: Processes that read images for each training process.
        backbone: A timm model, whose crop, normalisation and default size are used.
        bit_depth: The bits that 16-bit files use; by default, what a sample of 256 needs.
    """

    in_channels = 3
    _default_size = 224

    def __init__(
        self,
        *,
        root: str,
        batch_size: int = 256,
        val_fraction: float = 0.01,
        augment: bool | Literal["crop"] = True,
        normalization: Literal["imagenet", "unit"] = "imagenet",
        num_workers: int = 4,
        backbone: str | None = None,
        bit_depth: int | None = None,
        **options: Any,
    ) -> None:
        check_choice("normalization", normalization, ("imagenet", "unit"))
        super().__init__(
            root=root,
            batch_size=batch_size,
            val_fraction=val_fraction,
            augment=augment,
            normalization=normalization,
            **options,
        )
        self.num_workers = check_integer("num_workers", num_workers, 0, MAX_WORKERS)
        self._framing = Framing(self.image_size, round(self.image_size / _CENTRE_CROP_SHARE))
        self._open_folder(backbone, bit_depth)

    @override
    def _read(self) -> Listing:
        listing = list_images(self._layout)
        self.bit_depth = self.bit_depth or _sampled_bit_depth(listing["train"].images)
        return listing

    @override
    def _fit_normalizer(self, images: tuple[str, ...]) -> Normalizer:
        return fixed_normalizer(self.normalization, self.in_channels)

    def _transform(self, training: bool) -> Callable[[Image.Image], Tensor]:
        if not (training and self.augment):
            return self._framing
        interpolation = v2.InterpolationMode(self._framing.interpolation)
        crop = v2.RandomResizedCrop(self.image_size, interpolation=interpolation)
        flip = v2.RandomHorizontalFlip(0.0 if self.augment == "crop" else 0.5)
        steps: Callable[[Image.Image], Tensor] = v2.Compose([crop, flip, v2.PILToTensor()])
        return steps

    @override
    def _load(
        self, split: str, batches: Sequence[Tensor], seed: int | None = None
    ) -> Iterator[Batch]:
        device = torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device
        normalize = self.card.normalizer.to(device)
        indices = [batch.tolist() for batch in batches]
        transform = self._transform(training=seed is not None)
        examples = self._splits[split]
        # Only a copy from pinned memory may run on while the host frees or reuses its source.
        pinned = device.type == "cuda"
        for batch in DataLoader(
            _Batches(examples, indices, transform, self.image_size, self.bit_depth, seed or 0),
            batch_size=None,
            num_workers=self.num_workers,
            pin_memory=pinned,
            generator=torch.Generator(),  # Or it would draw from the global one.
        ):
            if isinstance(batch, ValueError):
                raise batch
            images, labels = (part.to(device, non_blocking=pinned) for part in batch)
            yield normalize(images), labels
