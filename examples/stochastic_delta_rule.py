"""Train your own LightningModule with the stochastic delta rule, on one process or several.

python examples/stochastic_delta_rule.py
python examples/stochastic_delta_rule.py --devices 2    # DDP
torchrun --nproc-per-node 2 examples/stochastic_delta_rule.py --devices 2
"""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_sdr import StochasticDeltaRule


class Regressor(LightningModule):
    """Knows nothing of the noise."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self.network(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main(devices: int = 1) -> None:
    seed_everything(0)
    inputs = 6 * torch.rand(512, 1) - 3
    data = DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=32, shuffle=True)

    model, noise = Regressor(), StochasticDeltaRule(beta=0.05, zeta=0.7)
    strategy = "ddp" if devices > 1 else "auto"
    trainer = Trainer(max_epochs=20, devices=devices, strategy=strategy, callbacks=[noise])
    trainer.fit(model, data)

    unseen = torch.linspace(-3, 3, 100)[:, None]
    error = nn.functional.mse_loss(model.network(unseen), unseen.sin())
    ratio = noise.summary()["noise_to_weight"]
    print(f"\nrank {trainer.global_rank}: error {error:.4f}, noise to weight {ratio:.3e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=1)
    main(parser.parse_args().devices)
