"""Images with their labels."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

Images = TypeVar("Images", Tensor, tuple[str, ...])
Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Examples(Generic[Images]):
    """Images, as one uint8 (N, C, H, W) tensor or as paths, and their classes."""

    images: Images
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor) -> "Examples[Images]":
        if isinstance(self.images, Tensor):
            return Examples(self.images.index_select(0, indices), self.labels[indices])
        return Examples(tuple(self.images[i] for i in indices.tolist()), self.labels[indices])
