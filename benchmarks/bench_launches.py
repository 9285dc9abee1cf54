"""How many operations a step launches, for models of 10 and 100 layers."""

from torch import nn

SHAPES = [(32, 32), (64, 32), (96, 16), (128, 8), (160, 4)]


def five_shapes(layers, device):
    return nn.Sequential(*(nn.Linear(*SHAPES[n % 5], device=device) for n in range(layers)))
