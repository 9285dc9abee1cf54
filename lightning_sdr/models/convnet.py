"""Reconstructions of the four convnets in section 5.2 of Li, Gong and Yang."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal, get_args

from torch import nn

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr.models.arguments import check_network_arguments, check_weight_count
from lightning_sdr.models.classifier import ImageClassifier
from lightning_sdr.models.layers import CrossChannelNorm, LocallyConnected2d, with_gaussian_weights

Variant = Literal["mnist", "svhn", "cifar10", "cifar100"]

_HIDDEN_SIZES = {"mnist": [150], "svhn": [512], "cifar10": [128], "cifar100": [128, 128]}
_Layers = OrderedDict[str, nn.Module]


def _pool() -> nn.Module:
    """Return the pooling that takes a side of n to n // 2."""
    return nn.MaxPool2d(3, 2, ceil_mode=True)


def _mnist_trunk(in_channels: int, image_size: int, std: float) -> tuple[_Layers, int]:
    layers: _Layers = OrderedDict(
        conv1=with_gaussian_weights(nn.Conv2d(in_channels, 32, 4), std),
        pool1=_pool(),
        relu1=nn.ReLU(),
        conv2=with_gaussian_weights(nn.Conv2d(32, 64, 5), std),
        pool2=_pool(),
        relu2=nn.ReLU(),
    )
    side = ((image_size - 3) // 2 - 4) // 2
    return layers, 64 * side**2


def _local_trunk(in_channels: int, image_size: int, std: float) -> tuple[_Layers, int]:
    side = image_size // 4
    layers: _Layers = OrderedDict(
        conv1=with_gaussian_weights(nn.Conv2d(in_channels, 64, 5, padding=2), std),
        pool1=_pool(),
        relu1=nn.ReLU(),  # The same as before max-pooling, for a quarter of the work.
        norm1=CrossChannelNorm(64),
        conv2=with_gaussian_weights(nn.Conv2d(64, 64, 5, padding=2), std),
        relu2=nn.ReLU(),
        norm2=CrossChannelNorm(64),
        pool2=_pool(),
        local3=LocallyConnected2d(64, 64, side, std),
        relu3=nn.ReLU(),
        local4=LocallyConnected2d(64, 32, side, std),
        relu4=nn.ReLU(),
    )
    return layers, 32 * side**2


def convnet(
    variant: Variant,
    dropout: float,
    num_classes: int,
    in_channels: int,
    image_size: int,
    std: float,
) -> nn.Module:
    # Each position has its own filters, or its own inputs to the first hidden layer.
    per_position = 64 * 150 if variant == "mnist" else 9 * 64 * 96 + 32 * _HIDDEN_SIZES[variant][0]
    check_weight_count((image_size // 4) ** 2 * per_position, "image_size")
    trunk = _mnist_trunk if variant == "mnist" else _local_trunk
    layers, features = trunk(in_channels, image_size, std)
    layers["flatten"] = nn.Flatten()
    for number, size in enumerate(_HIDDEN_SIZES[variant], start=1):
        layers[f"fc{number}"] = with_gaussian_weights(nn.Linear(features, size), std)
        layers[f"fc{number}_relu"] = nn.ReLU()
        if number == 1:
            layers["dropout"] = nn.Dropout(dropout)
        features = size
    layers["classifier"] = with_gaussian_weights(nn.Linear(features, num_classes), std)
    return nn.Sequential(layers)


class LitConvNet(ImageClassifier):
    """The convnet for one data set; it expects `normalization="mean_image"`.

    The classes, channels and image size are that data set's unless they are given.

    "mnist" has a 4×4 convolution of 32 filters and a 5×5 one of 64, each with pooling, and 150
    units. The others have two 5×5 convolutions of 64, with pooling and response normalisation, and
    two locally connected 3×3 layers of 64 and 32. Then "svhn" has 512 units, "cifar10" 128 and
    "cifar100" twice 128. Dropout follows the first of those layers. Momentum is not Nesterov's.
    """

    _nesterov = False

    def __init__(
        self,
        variant: Variant,
        *,
        dropout: float = 0.0,
        initial_std: float = 0.01,
        num_classes: int | None = None,
        in_channels: int | None = None,
        image_size: int | None = None,
        learning_rate: float = 0.001,
        learning_rate_drops: Sequence[float] = (0.75,),
        weight_decay: float = 0.0,
        **training: Any,
    ) -> None:
        check_choice("variant", variant, get_args(Variant))
        if num_classes is None:
            num_classes = 100 if variant == "cifar100" else 10
        if in_channels is None:
            in_channels = 1 if variant == "mnist" else 3
        if image_size is None:
            image_size = 28 if variant == "mnist" else 32
        check_network_arguments(
            num_classes,
            in_channels,
            image_size,
            dropout,
            smallest_image=15 if variant == "mnist" else 4,
        )
        std = check_number("initial_std", initial_std, 0, open_low=True)
        network = convnet(variant, dropout, num_classes, in_channels, image_size, std)
        super().__init__(
            network,
            num_classes=num_classes,
            learning_rate=learning_rate,
            learning_rate_drops=learning_rate_drops,
            weight_decay=weight_decay,
            **training,
        )
