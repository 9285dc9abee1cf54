"""Your own LightningModule, with its standard dropout made evolutional by one callback."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_sdr import EvolutionalDropoutCallback


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 10))

    def training_step(self, batch):
        pixels, labels = batch
        return functional.cross_entropy(self.net(pixels), labels)

    def test_step(self, batch):
        pixels, labels = batch
        self.log("accuracy", (self.net(pixels).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main():
    seed_everything(0)
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
    train, test = random_split(digits, [0.8, 0.2])

    model, dropout = Classifier(), EvolutionalDropoutCallback()
    trainer = Trainer(
        callbacks=[dropout], max_epochs=8, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(train, batch_size=100, shuffle=True))
    (scores,) = trainer.test(model, DataLoader(test, batch_size=100), verbose=False)

    print(f"Test accuracy: {scores['accuracy']:.3f}")
    for name, probabilities in dropout.probabilities.items():
        favour = probabilities.max() * len(probabilities)
        print(f"{name}: the strongest unit is {favour:.1f} times as large as the average one")


if __name__ == "__main__":
    main()
