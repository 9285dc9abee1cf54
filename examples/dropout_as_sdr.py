"""Dropout is one draw of the stochastic delta rule (section 3 of its paper).

Take σ = μ·√(p/(1−p)), and a standardised Bernoulli ε that all weights leaving a unit share.
The outputs then equal dropout's. The gradients do not: dropout masks them too.
"""

import math

import torch
from torch import Tensor, nn
from torch.func import functional_call


def dropout_draw(mean: Tensor, kept: Tensor, p: float) -> Tensor:
    """Return w* = μ + σ·ε, where `kept` says which input units or channels stay."""
    epsilon = (kept - (1 - p)) / math.sqrt(p * (1 - p))
    sigma = mean * math.sqrt(p / (1 - p))
    return mean + sigma * epsilon.view(1, -1, *[1] * (mean.dim() - 2))


def main(p: float = 0.3) -> None:
    torch.manual_seed(0)
    cases = [
        (nn.Linear(20, 5), nn.Dropout(p), torch.randn(1, 20)),
        (nn.Conv2d(20, 5, 3), nn.Dropout2d(p), torch.randn(1, 20, 8, 8)),
    ]
    for layer, dropout, example in cases:
        dropped = dropout(example)
        kept = dropped.reshape(20, -1).any(1).float()
        drawn = functional_call(layer, {"weight": dropout_draw(layer.weight, kept, p)}, example)
        gap = (drawn - layer(dropped)).abs().max()
        print(
            f"{type(layer).__name__}: {20 - int(kept.sum())} units dropped, largest gap {gap:.1e}"
        )


if __name__ == "__main__":
    main()
