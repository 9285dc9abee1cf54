"""What every image DataModule shares: its options, its three splits and their loaders."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, Literal, TypeVar

from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr.data.loaders import EvaluationLoader, ResumableDataModule, TrainingLoader
from lightning_sdr.data.normalization import NORMALIZATIONS, Normalization
from lightning_sdr.data.splits import split_indices, with_wrong_labels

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


class ImageDataModule(ResumableDataModule, ABC, Generic[Images]):
    """Batches of normalised float images and their classes.

    Args:
        root: The folder that holds the data.
        batch_size: Images in a batch, on each process.
        val_fraction: The share of the training images kept for validation; 0 turns it off.
        augment: Whether to crop and flip training images at random; "crop" never flips.
        normalization: "standard" (each channel to mean 0, variance 1), "mean_image" (0 to 255,
            minus the mean image), "unit" (0 to 1) or "imagenet" (ImageNet's channel statistics).
        train_size: Train on only this many images.
        image_size: Resize to a square with this side.
        label_noise: The share of training labels made wrong. Other splits keep true labels.
        split_seed: Fixes the validation split, the subset and the wrong labels.
    """

    in_channels: int
    _default_size: int

    def __init__(
        self,
        *,
        root: str = "data",
        batch_size: int = 100,
        val_fraction: float = 0.1,
        augment: bool | Literal["crop"] = False,
        normalization: Normalization = "standard",
        train_size: int | None = None,
        image_size: int | None = None,
        label_noise: float = 0.0,
        split_seed: int = 0,
    ) -> None:
        super().__init__()
        check_choice("augment", augment, (False, True, "crop"))
        check_choice("normalization", normalization, NORMALIZATIONS)
        self.root = Path(root).expanduser()
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self.val_fraction = check_number("val_fraction", val_fraction, 0, 1)
        self.augment = augment
        self.normalization = normalization
        self.train_size = None if train_size is None else check_integer("train_size", train_size, 1)
        size = self._default_size if image_size is None else image_size
        self.image_size = check_integer("image_size", size, 1)
        self.label_noise = check_number("label_noise", label_noise, 0, 1)
        self.split_seed = check_integer("split_seed", split_seed, 0)
        self._splits: dict[str, Examples[Images]] = {}

    @property
    @abstractmethod
    def num_classes(self) -> int: ...

    @abstractmethod
    def _read(self) -> dict[str, Examples[Images]]:
        """Return "train", "test" and, if the data comes with one, "val"."""

    @abstractmethod
    def _load(
        self, split: str, batches: Sequence[Tensor], seed: int | None = None
    ) -> Iterable[Batch]:
        """Turn indices into batches. A seed is given in training only, for the augmentation."""

    @override
    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._splits = self._splits or self._split(self._read())
        if len(self._splits["val"]) == 0:
            if stage == "validate":
                raise ValueError("There is nothing to validate on, as val_fraction is 0.")
            if stage == "fit" and self.trainer is not None:
                # Lightning warns of an empty loader, and of a missing one.
                self.trainer.limit_val_batches = 0

    def _split(self, read: dict[str, Examples[Images]]) -> dict[str, Examples[Images]]:
        share = 0.0 if "val" in read else self.val_fraction
        kept, held_out = split_indices(len(read["train"]), share, self.train_size, self.split_seed)
        train = read["train"].take(kept)
        labels = with_wrong_labels(
            train.labels, self.label_noise, self.num_classes, self.split_seed
        )
        return {"val": read["train"].take(held_out), **read, "train": replace(train, labels=labels)}

    def _size(self, split: str) -> int:
        if not self._splits:
            raise RuntimeError("Call setup('fit') before asking for a loader.")
        return len(self._splits[split])

    def _evaluation_loader(self, split: str) -> EvaluationLoader:
        load = partial(self._load, split)
        return EvaluationLoader(self, self._size(split), self.batch_size, load)

    @override
    def train_dataloader(self) -> TrainingLoader:
        load = partial(self._load, "train")
        return TrainingLoader(self, self._size("train"), self.batch_size, load)

    @override
    def val_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader("val")

    @override
    def test_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader("test")

    @override
    def predict_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader("test")
