"""scikit-learn's handwritten digits, which need no download."""

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sdr.data.examples import Examples
from lightning_sdr.data.in_memory import InMemoryDataModule
from lightning_sdr.data.splits import split_indices

_BRIGHTEST = 16
_TEST_FRACTION = 0.2
# Not `split_seed`: no setting may turn a test image into a training image.
_TEST_SEED = 1797


class DigitsDataModule(InMemoryDataModule):
    """1,797 grey 8×8 digits, a fixed fifth of them for testing. `root` is not used."""

    num_classes = 10
    in_channels = 1
    _default_size = 8

    @override
    def _read(self) -> dict[str, Examples[Tensor]]:
        from sklearn.datasets import load_digits  # Slow to import, and only this set needs it.

        digits = load_digits()
        images = torch.from_numpy(digits.images * (255 / _BRIGHTEST)).round().byte().unsqueeze(1)
        examples = Examples(images, torch.from_numpy(digits.target).long())
        train, test = split_indices(len(examples), _TEST_FRACTION, None, _TEST_SEED)
        return {"train": examples.take(train), "test": examples.take(test)}
