"""Large image sets, streamed from folders with ImageNet's standard transforms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer
from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.data.decode import open_image
from lightning_sdr.data.folders import Listing, find_classes, list_images
from lightning_sdr.data.images import Batch, Examples, ImageDataModule
from lightning_sdr.data.normalization import fixed_normalizer

_CENTRE_CROP_SHARE = 224 / 256


@dataclass
class _Batches(Dataset[Batch | ValueError]):
    """Item i is the i-th batch, as uint8."""

    examples: Examples[tuple[str, ...]]
    batches: Sequence[list[int]]
    transform: v2.Transform
    image_size: int
    seed: int

    def __len__(self) -> int:
        return len(self.batches)

    @override
    def __getitem__(self, index: int) -> Batch | ValueError:
        indices = self.batches[index]
        images = torch.empty(len(indices), 3, self.image_size, self.image_size, dtype=torch.uint8)
        for row, example in zip(images, indices, strict=True):
            try:
                image = open_image(self.examples.images[example], 3)
            except ValueError as error:
                # Raised in a worker, its message would be buried in a traceback.
                return error
            # A seed for each image makes it the same whichever worker or process reads it.
            with seeded_global_generator(derive_seed(self.seed, example), torch.device("cpu")):
                row.copy_(v2.functional.pil_to_tensor(self.transform(image)))
        return images, self.examples.labels[indices]


class ImageNetDataModule(ImageDataModule[tuple[str, ...]]):
    """Images in `train/<class>/` and `val/<class>/`, read as needed; 224×224 by default.

    Args:
        root: The folder that holds `train/`.
        batch_size: Images in a batch, on each process.
        val_fraction: The share of the training images kept for validation; 0 turns it off.
        augment: Whether to take random resized crops and flip them; "crop" never flips.
        normalization: "imagenet" (ImageNet's channel statistics) or "unit" (0 to 1).
        num_workers: Processes that read images for each training process.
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
        self.num_workers = check_integer("num_workers", num_workers, 0)
        self.classes = find_classes(self.root)

    @property
    @override
    def num_classes(self) -> int:
        return len(self.classes)

    @override
    def _read(self) -> Listing:
        return list_images(self.root, self.classes)

    def _transform(self, training: bool) -> v2.Transform:
        if training and self.augment:
            flip = v2.RandomHorizontalFlip(0.0 if self.augment == "crop" else 0.5)
            return v2.Compose([v2.RandomResizedCrop(self.image_size), flip])
        shorter_side = round(self.image_size / _CENTRE_CROP_SHARE)
        return v2.Compose([v2.Resize(shorter_side), v2.CenterCrop(self.image_size)])

    @override
    def _load(
        self, split: str, batches: Sequence[Tensor], seed: int | None = None
    ) -> Iterator[Batch]:
        device = torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device
        normalize = fixed_normalizer(self.normalization, self.in_channels).to(device)
        indices = [batch.tolist() for batch in batches]
        transform = self._transform(training=seed is not None)
        for batch in DataLoader(
            _Batches(self._splits[split], indices, transform, self.image_size, seed or 0),
            batch_size=None,
            num_workers=self.num_workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # Or it would draw from the global one.
        ):
            if isinstance(batch, ValueError):
                raise batch
            images, labels = (part.to(device, non_blocking=True) for part in batch)
            yield normalize(images), labels
