"""The truth table of n-bit parity."""

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError

# A batch is the whole table, which doubles with each bit.
_MAX_BITS = 20
_MAX_STEPS_PER_EPOCH = 10_000_000


def parity_table(num_bits: int) -> tuple[Tensor, Tensor]:
    """Return every pattern of `num_bits` zeros and ones, and label 1 where the ones are odd."""
    bits = (torch.arange(2**num_bits)[:, None] >> torch.arange(num_bits)) & 1
    return bits.float(), bits.sum(dim=1) % 2


class ParityDataModule(LightningDataModule):
    """Every batch is the whole truth table, in validation and test too: nothing is held out.

    Args:
        num_bits: Length of a pattern, from 2 to 20.
        steps_per_epoch: Times that a training epoch presents the table.
    """

    def __init__(self, *, num_bits: int = 4, steps_per_epoch: int = 100) -> None:
        super().__init__()
        self.num_bits = check_integer("num_bits", num_bits, 2)
        if num_bits > _MAX_BITS:
            raise RefusalError(f"num_bits must be at most {_MAX_BITS}, got {num_bits}.")
        self.steps_per_epoch = check_integer(
            "steps_per_epoch", steps_per_epoch, 1, _MAX_STEPS_PER_EPOCH
        )

    def _loader(self, batches: int) -> DataLoader[tuple[Tensor, Tensor]]:
        tables = [parity_table(self.num_bits)] * batches
        return DataLoader(tables, batch_size=None)  # type: ignore[arg-type]

    def train_dataloader(self) -> DataLoader[tuple[Tensor, Tensor]]:
        return self._loader(self.steps_per_epoch)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, Tensor]]:
        return self._loader(1)

    def test_dataloader(self) -> DataLoader[tuple[Tensor, Tensor]]:
        return self._loader(1)

    def predict_dataloader(self) -> DataLoader[tuple[Tensor, Tensor]]:
        return self._loader(1)
