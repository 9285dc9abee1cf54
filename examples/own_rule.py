"""A rule of your own: each weight is dropped, or scaled up, at every step (DropConnect)."""

import torch
from lightning.pytorch import Trainer, seed_everything

from lightning_sdr import NoiseRule, WeightNoiseCallback
from lightning_sdr.data import DigitsDataModule
from lightning_sdr.models import LitMLP


class DropWeights(NoiseRule):
    min_dims = 2

    def __init__(self, p=0.2):
        self.p = p

    def perturb(self, weight, context):
        return weight * (torch.rand_like(weight) >= self.p) / (1 - self.p)


def main() -> float:
    seed_everything(0)
    model, data = LitMLP(hidden_sizes=[64], learning_rate=0.05), DigitsDataModule(batch_size=64)
    trainer = Trainer(max_epochs=5, devices=1, callbacks=[WeightNoiseCallback(DropWeights())])
    trainer.fit(model, data)
    return trainer.test(model, data)[0]["test/accuracy"]


if __name__ == "__main__":
    main()
