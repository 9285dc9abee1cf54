"""Ask whether noise helps a regression model of your own."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_sdr.experiments import Comparison, compare


class Regressor(LightningModule):
    def __init__(self, learning_rate: float = 0.01) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.network = nn.Sequential(
            nn.Linear(10, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 1)
        )

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self.network(inputs).squeeze(1), targets)

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.log("val_mse", self.training_step(batch, batch_idx))

    def test_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.log("test_mse", self.training_step(batch, batch_idx))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


class Diabetes(LightningDataModule):
    """Efron, Hastie, Johnstone and Tibshirani's 442 patients, as scikit-learn ships them."""

    def setup(self, stage: str) -> None:
        inputs, targets = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True))
        # The split has its own generator, so that every seed is tested on the same patients.
        self.train, self.validation, self.test = random_split(
            TensorDataset(inputs * 20, targets / 100),
            [0.6, 0.2, 0.2],
            torch.Generator().manual_seed(0),
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, batch_size=32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, batch_size=128)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, batch_size=128)


def main(epochs: int = 30, seeds: int = 5) -> Comparison:
    config = {"model": Regressor, "data": Diabetes, "trainer.max_epochs": epochs}
    return compare(config, metric="mse", seeds=seeds, name="diabetes")


if __name__ == "__main__":
    print(main().verdicts)
