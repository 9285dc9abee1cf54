"""Small image sets, kept as uint8 on the training device and augmented there."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize
from typing_extensions import override

from lightning_sdr.data.augment import crop_and_flip, crop_padding, draw_augmentations
from lightning_sdr.data.examples import Batch, Examples
from lightning_sdr.data.images import ImageDataModule
from lightning_sdr.data.limits import check_fits_in_memory
from lightning_sdr.data.normalization import Normalizer, fit_normalizer


class InMemoryDataModule(ImageDataModule[Tensor]):
    @override
    def _split(self, read: dict[str, Examples[Tensor]]) -> dict[str, Examples[Tensor]]:
        splits = super()._split(read)
        check_fits_in_memory(sum(map(len, splits.values())), self.in_channels, self.image_size)
        return {name: self._resized(split) for name, split in splits.items()}

    @override
    def _fit_normalizer(self, images: Tensor) -> Normalizer:
        return fit_normalizer(self.normalization, images)

    def _resized(self, examples: Examples[Tensor]) -> Examples[Tensor]:
        if len(examples) == 0 or examples.images.shape[-1] == self.image_size:
            return examples
        chunks = [resize(chunk, [self.image_size] * 2) for chunk in examples.images.split(1024)]
        return Examples(torch.cat(chunks).contiguous(), examples.labels)

    @override
    def _load(
        self, split: str, batches: Sequence[Tensor], seed: int | None = None
    ) -> Iterator[Batch]:
        if not batches:
            return
        device = torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device
        images, labels = (
            self._splits[split].images.to(device),
            self._splits[split].labels.to(device),
        )
        self._splits[split] = Examples(images, labels)
        normalize = self.card.normalizer.to(device)
        padding, draws = crop_padding(self.image_size), None
        if self.augment and seed is not None:
            draws = draw_augmentations(len(labels), padding, self.augment != "crop", seed).to(
                device
            )
        # One transfer an epoch, not one a batch.
        for indices in torch.cat(list(batches)).to(device).split(list(map(len, batches))):
            batch = images.index_select(0, indices)
            if draws is not None:
                batch = crop_and_flip(batch, draws[indices], padding)
            yield normalize(batch), labels[indices]
