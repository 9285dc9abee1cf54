"""What every image DataModule shares: its options, its three splits and their loaders."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal

import torch
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.data.card import CARD_KEY, DataCard, check_known
from lightning_sdr.data.decode import Framing
from lightning_sdr.data.examples import Examples, Images
from lightning_sdr.data.limits import MAX_BATCH_SIZE, MAX_IMAGE_SIZE
from lightning_sdr.data.loaders import ResumableDataModule
from lightning_sdr.data.normalization import NORMALIZATIONS, Normalization, Normalizer
from lightning_sdr.data.notices import few, notify
from lightning_sdr.data.splits import split_indices, with_wrong_labels


class ImageDataModule(ResumableDataModule, Generic[Images]):
    """Batches of normalised float images and their classes.

    Args:
        root: The folder that holds the data.
        batch_size: Images in a batch, on each process.
        val_fraction: The share of the training images kept for validation; 0 turns it off.
        augment: Whether to pad training images by an eighth of their side, and crop and flip them
            at random; "crop" never flips.
        normalization: "standard" (each channel to mean 0, variance 1), "mean_image" (0 to 255,
            minus the mean image), "unit" (0 to 1) or "imagenet" (ImageNet's channel statistics).
        train_size: Train on only this many images.
        image_size: Resize to a square with this side.
        label_noise: The share of training labels made wrong. Other splits keep true labels,
            unlike those of a set that is really noisy.
        split_seed: Fixes the validation split, the subset and the wrong labels, whatever the
            run's seed.

    Attributes:
        classes: The class names. The downloaded sets know them after `setup`.
        test_note: Says so, if the test scores are of validation data or there are none.
    """

    in_channels: int
    bit_depth: int | None = None
    has_test_set = True
    test_note: str | None = None
    _default_size: int
    _any_channels: ClassVar[bool] = False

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
        self.batch_size = check_integer("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        self.val_fraction = check_number("val_fraction", val_fraction, 0, 1)
        self.augment = augment
        self.normalization = normalization
        self.train_size = None if train_size is None else check_integer("train_size", train_size, 1)
        if image_size is not None:
            image_size = check_integer("image_size", image_size, 1, MAX_IMAGE_SIZE)
        self._given_size = image_size
        self._framing = Framing(image_size or self._default_size)
        self.label_noise = check_number("label_noise", label_noise, 0, 1)
        self.split_seed = check_integer("split_seed", split_seed, 0)
        self.classes: list[str] = []
        self._trained_classes: tuple[str, ...] = ()
        self._normalizer: Normalizer | None = None
        self._splits: dict[str, Examples[Images]] = {}

    @property
    def image_size(self) -> int:
        return self._framing.image_size

    @property
    @abstractmethod
    def num_classes(self) -> int: ...

    @abstractmethod
    def _read(self) -> dict[str, Examples[Images]]:
        """Return "train" and, if the data comes with them, "val" and "test"."""

    @abstractmethod
    def _fit_normalizer(self, images: Images) -> Normalizer: ...

    @override
    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage in ("test", "predict") and not self.has_test_set:
            raise RefusalError(self.test_note)
        if not self._splits:
            self._prepare_splits()
        self._skip_empty_validation(stage)

    def _prepare_splits(self) -> None:
        read = self._read()
        self.classes = self.classes or [str(label) for label in range(self.num_classes)]
        self._splits = self._split(read)
        self._normalizer = self._normalizer or self._fit_normalizer(self._splits["train"].images)
        trained = self._trained_classes
        if trained and list(trained) != self.classes:
            check_known(self.classes, trained)
            if absent := sorted(set(trained) - set(self.classes)):
                notify(f"The checkpoint also knows {few(absent)}, which the data lacks.")
            labels = torch.tensor([trained.index(name) for name in self.classes])
            for name, split in self._splits.items():
                self._splits[name] = replace(split, labels=labels[split.labels])

    def _split(self, read: dict[str, Examples[Images]]) -> dict[str, Examples[Images]]:
        share = 0.0 if "val" in read else self.val_fraction
        kept, held_out = split_indices(len(read["train"]), share, self.train_size, self.split_seed)
        train = read["train"].take(kept)
        labels = with_wrong_labels(
            train.labels, self.label_noise, self.num_classes, self.split_seed
        )
        return {"val": read["train"].take(held_out), **read, "train": replace(train, labels=labels)}

    @property
    def card(self) -> DataCard:
        """How this module turns an image into an input, and a label into a name."""
        if self._normalizer is None or not self._splits:
            raise RuntimeError("Call setup('fit') before asking for the data card.")
        classes = self._trained_classes or tuple(self.classes)
        return DataCard(classes, self.in_channels, self.bit_depth, self._framing, self._normalizer)

    def follow(self, card: DataCard | None, *, classes_only: bool = False) -> None:
        """Label and preprocess as a checkpoint's data was, whatever this module was told."""
        before = self._reading()
        if card is None:
            # Checkpoints without a card were trained on the top 8 of 16 bits.
            self.bit_depth = 16 if self.bit_depth or not self._splits else None
        else:
            check_known(self.classes, card.classes)
            self._trained_classes = card.classes
            if not classes_only:
                self._preprocess_as(card)
            elif card.image_size == self.image_size and card.framing.crop_mode == "center":
                # A run that began with central crops goes on with them, whatever its backbone's.
                self._framing = replace(self._framing, crop_mode="center", fill=())
        if self._splits and self._reading() != before:
            self._prepare_splits()

    def _reading(self) -> tuple[object, ...]:
        classes = self._trained_classes or tuple(self.classes)
        return classes, self.in_channels, self.bit_depth, self._framing

    def _preprocess_as(self, card: DataCard) -> None:
        if card.in_channels != self.in_channels and not self._any_channels:
            raise RefusalError(
                f"The checkpoint takes {card.in_channels} channels, but {type(self).__name__} "
                f"has {self.in_channels}."
            )
        for name in ("image_size", "in_channels"):
            if (trained := getattr(card, name)) != getattr(self, name):
                notify(f"Using the checkpoint's {name}, {trained}, not {getattr(self, name)}.")
        self.in_channels, self.bit_depth = card.in_channels, card.bit_depth or self.bit_depth
        self._framing, self._normalizer = card.framing, card.normalizer

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({CARD_KEY: self.card.stored()} if self._splits else {})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        card = DataCard.from_stored(state_dict[CARD_KEY]) if CARD_KEY in state_dict else None
        # A resumed fit may change its preprocessing on purpose, as progressive resizing does.
        fitting = self.trainer is not None and self.trainer.state.fn == TrainerFn.FITTING
        self.follow(card, classes_only=fitting)
