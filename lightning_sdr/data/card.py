"""What a checkpoint keeps about its images, so that new ones are read as those were."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from lightning_sdr._checks import check_version
from lightning_sdr._errors import RefusalError
from lightning_sdr.data.decode import Framing, open_image
from lightning_sdr.data.normalization import Normalizer
from lightning_sdr.data.notices import few

CARD_KEY = "data_card"
# Version 2 added the framing's `crop_mode` and `fill`, whose defaults are what version 1 did.
_FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False)
class DataCard:
    classes: tuple[str, ...]
    in_channels: int
    bit_depth: int | None
    framing: Framing
    normalizer: Normalizer

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def image_size(self) -> int:
        return self.framing.image_size

    def read(self, path: str) -> Tensor:
        """Return an image file's uint8 (C, H, W) pixels, not yet normalised."""
        return self.framing(open_image(path, self.in_channels, self.bit_depth))

    def stored(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            "classes": list(self.classes),
            "in_channels": self.in_channels,
            "bit_depth": self.bit_depth,
            "framing": asdict(self.framing),
            "mean": self.normalizer.mean,
            "scale": self.normalizer.scale,
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "DataCard":
        check_version("The checkpoint's data card", stored.get("version"), _FORMAT_VERSION)
        return cls(
            tuple(stored["classes"]),
            stored["in_channels"],
            stored["bit_depth"],
            Framing(**stored["framing"]),
            Normalizer(stored["mean"].cpu(), stored["scale"].cpu()),
        )


def find_card(checkpoint: Mapping[str, Any]) -> DataCard | None:
    """Return the card in the DataModule's state, which Lightning files under the class's name."""
    states = [state for state in checkpoint.values() if isinstance(state, dict)]
    stored = next((state[CARD_KEY] for state in states if CARD_KEY in state), None)
    return None if stored is None else DataCard.from_stored(stored)


def check_known(classes: Sequence[str], trained: Sequence[str]) -> None:
    if unknown := sorted(set(classes) - set(trained)):
        absent = sorted(set(trained) - set(classes))
        lacks = f", and lacks its {few(absent)}" if absent else ""
        raise RefusalError(
            f"The data has {few(unknown)}, which the checkpoint was not trained on{lacks}; "
            "give the classes the names that they had in training."
        )
