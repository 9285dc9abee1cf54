"""The DenseNets on which Frazier-Logue and Hanson test the stochastic delta rule."""

from typing import Any

from lightning_sdr.models.arguments import check_network_arguments
from lightning_sdr.models.classifier import ImageClassifier
from lightning_sdr.models.dense_blocks import densenet


class LitDenseNet(ImageClassifier):
    """DenseNet for small images, with dropout behind every convolution but the first.

    DenseNet-40 has 1.1 million parameters, DenseNet-100 has 7.2 million, and DenseNet-BC 250 has
    6.7 million.

    Args:
        depth: 3n + 4, or 6n + 4 with bottlenecks, for n layers in each of the three blocks.
        growth_rate: The channels that each layer adds.
        bottleneck: Whether each layer starts with a 1×1 convolution.
        compression: The share of the channels that a transition keeps.
        memory_efficient: Recompute each layer's input in backward instead of keeping it.
            Gradients are the same up to rounding, and checkpoints are interchangeable.
    """

    def __init__(
        self,
        depth: int,
        *,
        growth_rate: int = 12,
        bottleneck: bool = False,
        compression: float = 1.0,
        memory_efficient: bool = False,
        dropout: float = 0.0,
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: int = 32,
        **training: Any,
    ) -> None:
        check_network_arguments(num_classes, in_channels, image_size, dropout, smallest_image=4)
        network = densenet(
            depth,
            growth_rate=growth_rate,
            bottleneck=bottleneck,
            compression=compression,
            memory_efficient=memory_efficient,
            dropout=dropout,
            num_classes=num_classes,
            in_channels=in_channels,
        )
        super().__init__(network, num_classes=num_classes, **training)
