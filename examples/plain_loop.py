"""The stochastic delta rule in a plain PyTorch loop."""

import torch
from torch import nn

from lightning_sdr import WeightNoise


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    noise = WeightNoise(model, beta=0.05, zeta=0.7)

    for epoch in range(20):
        for index, inputs in enumerate(6 * torch.rand(16, 32, 1) - 3, start=1):
            optimizer.zero_grad()
            with noise.sampled():
                nn.functional.mse_loss(model(inputs), inputs.sin()).backward()
            if index % 8 == 0:  # Twice an epoch.
                noise.update(epoch=epoch)
            optimizer.step()

    unseen = torch.linspace(-3, 3, 100)[:, None]
    print(f"error {nn.functional.mse_loss(model(unseen), unseen.sin()):.4f}")


if __name__ == "__main__":
    main()
