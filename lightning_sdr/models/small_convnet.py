"""A small BatchNorm convnet that trains quickly on a CPU."""

from collections import OrderedDict
from typing import Any

from torch import nn

from lightning_sdr._checks import check_integer
from lightning_sdr.models.arguments import MAX_WIDTH, check_network_arguments, check_weight_count
from lightning_sdr.models.classifier import ImageClassifier


def small_convnet(width: int, in_channels: int, num_classes: int, dropout: float) -> nn.Module:
    check_weight_count(width * (9 * in_channels + 270 * width + 4 * num_classes), "width")
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, multiple in enumerate((1, 2, 2, 4, 4), start=1):
        channels = multiple * width
        layers[f"conv{number}"] = nn.Conv2d(in_channels, channels, 3, padding=1, bias=False)
        if number in (1, 3):
            # Pooling first leaves BatchNorm and ReLU a quarter of the work.
            layers[f"pool{number}"] = nn.MaxPool2d(2)
        layers[f"norm{number}"] = nn.BatchNorm2d(channels)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
        if number == 3:
            layers["dropout1"] = nn.Dropout(dropout)
        in_channels = channels
    layers.update(
        average=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        dropout2=nn.Dropout(dropout),
        classifier=nn.Linear(in_channels, num_classes),
    )
    return nn.Sequential(layers)


class LitSmallConvNet(ImageClassifier):
    """Five 3×3 convolutions of `width` to 4·`width` channels, for images of any size from 8.

    Each has BatchNorm. Dropout follows the third, and the global average.
    """

    def __init__(
        self,
        *,
        width: int = 16,
        dropout: float = 0.0,
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: int = 32,
        weight_decay: float = 5e-4,
        **training: Any,
    ) -> None:
        check_network_arguments(num_classes, in_channels, image_size, dropout, smallest_image=8)
        width = check_integer("width", width, 1, MAX_WIDTH)
        network = small_convnet(width, in_channels, num_classes, dropout)
        super().__init__(network, num_classes=num_classes, weight_decay=weight_decay, **training)
