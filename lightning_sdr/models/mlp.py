"""A multilayer perceptron."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from lightning_sdr._checks import check_integer
from lightning_sdr.models.arguments import (
    MAX_DEPTH,
    MAX_WIDTH,
    check_network_arguments,
    check_weight_count,
)
from lightning_sdr.models.classifier import ImageClassifier


def mlp(inputs: int, hidden_sizes: Sequence[int], num_classes: int, dropout: float) -> nn.Module:
    check_integer("the length of hidden_sizes", len(hidden_sizes), 0, MAX_DEPTH)
    hidden_sizes = [check_integer("each of hidden_sizes", n, 1, MAX_WIDTH) for n in hidden_sizes]
    weights = sum(a * b for a, b in pairwise([inputs, *hidden_sizes, num_classes]))
    check_weight_count(weights, "hidden_sizes or image_size")
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, size in enumerate(hidden_sizes, start=1):
        layers[f"fc{number}"] = nn.Linear(inputs, size)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
        layers[f"dropout{number}"] = nn.Dropout(dropout)
        inputs = size
    layers["classifier"] = nn.Linear(inputs, num_classes)
    return nn.Sequential(layers)


class LitMLP(ImageClassifier):
    """Fully connected ReLU layers of `hidden_sizes` units, each with dropout behind it."""

    def __init__(
        self,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        dropout: float = 0.0,
        num_classes: int = 10,
        in_channels: int = 1,
        image_size: int = 8,
        learning_rate: float = 0.05,
        **training: Any,
    ) -> None:
        check_network_arguments(num_classes, in_channels, image_size, dropout, smallest_image=1)
        network = mlp(in_channels * image_size**2, hidden_sizes, num_classes, dropout)
        super().__init__(network, num_classes=num_classes, learning_rate=learning_rate, **training)
