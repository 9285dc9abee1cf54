"""torchvision's DenseNet-121, for ImageNet."""

from collections.abc import Sequence
from typing import Any

import torchvision
from torch import Tensor, nn

from lightning_sdr.models.arguments import check_network_arguments
from lightning_sdr.models.classifier import ImageClassifier


def _apply_own_dropout(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    dropped: Tensor = layer.get_submodule("dropout")(output)
    return dropped


def densenet121(num_classes: int, in_channels: int, dropout: float) -> nn.Module:
    network = torchvision.models.densenet121(num_classes=num_classes)
    stem = network.features.conv0
    if in_channels != stem.in_channels:
        network.features.conv0 = nn.Conv2d(in_channels, stem.out_channels, 7, 2, 3, bias=False)
        nn.init.kaiming_normal_(network.features.conv0.weight)
    # torchvision's `drop_rate` calls a function, which leaves surgery no layer to replace.
    for name, layer in list(network.named_modules()):
        if name.rpartition(".")[2].startswith("denselayer"):
            layer.dropout = nn.Dropout(dropout)
            layer.register_forward_hook(_apply_own_dropout)
    module: nn.Module = network
    return module


class LitDenseNet121(ImageClassifier):
    """DenseNet-121 with dropout behind each dense layer. It also logs top-5 accuracy.

    `model.network.state_dict()` loads into `torchvision.models.densenet121()`.
    """

    _top5 = True

    def __init__(
        self,
        *,
        dropout: float = 0.0,
        num_classes: int = 1000,
        in_channels: int = 3,
        image_size: int = 224,
        learning_rate_drops: Sequence[float] = (1 / 3, 2 / 3),
        **training: Any,
    ) -> None:
        check_network_arguments(num_classes, in_channels, image_size, dropout, smallest_image=32)
        network = densenet121(num_classes, in_channels, dropout)
        super().__init__(
            network, num_classes=num_classes, learning_rate_drops=learning_rate_drops, **training
        )
