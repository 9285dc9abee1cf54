"""The network on which Li, Gong and Yang compare evolutional dropout with BatchNorm."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr.models.arguments import check_network_arguments, check_weight_count
from lightning_sdr.models.classifier import ImageClassifier
from lightning_sdr.models.layers import with_gaussian_weights

_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid}


def bn_comparison_net(
    batch_norm: bool,
    activation: str,
    dropout: float,
    num_classes: int,
    in_channels: int,
    image_size: int,
) -> nn.Module:
    features = 64 * (image_size // 8) ** 2
    check_weight_count(features * num_classes, "image_size")

    def conv(inputs: int, outputs: int, std: float) -> nn.Module:
        return with_gaussian_weights(nn.Conv2d(inputs, outputs, 5, padding=2), std)

    def norm(channels: int) -> nn.Module:
        return nn.BatchNorm2d(channels, affine=False) if batch_norm else nn.Identity()

    return nn.Sequential(
        OrderedDict(
            conv1=conv(in_channels, 32, 1e-4),
            pool1=nn.MaxPool2d(3, 2, ceil_mode=True),
            norm1=norm(32),
            activation1=_ACTIVATIONS[activation](),
            conv2=conv(32, 32, 0.01),
            norm2=norm(32),
            activation2=_ACTIVATIONS[activation](),
            pool2=nn.AvgPool2d(3, 2, ceil_mode=True),
            conv3=conv(32, 64, 0.01),
            norm3=norm(64),
            activation3=_ACTIVATIONS[activation](),
            dropout=nn.Dropout(dropout),
            pool3=nn.AvgPool2d(3, 2, ceil_mode=True),
            flatten=nn.Flatten(),
            classifier=with_gaussian_weights(nn.Linear(features, num_classes)),
        )
    )


class LitBNComparisonNet(ImageClassifier):
    """Caffe's three-convolution CIFAR-10 network; it expects `normalization="mean_image"`.

    Three 5×5 convolutions, each with pooling, and one linear layer. Caffe's response normalisation,
    doubled learning rates for biases and second drop of the learning rate are not reproduced.
    Momentum is not Nesterov's.

    Args:
        batch_norm: Add BatchNorm, with no scale or shift, to each convolution.
        dropout: The rate behind the last convolution.
        classifier_decay_factor: Multiplies the weight decay of the last layer's weights. None is
            Caffe's 250 without BatchNorm, and 1 with it, as normalised features cannot grow to
            make up for the decay. After 6 epochs with BatchNorm, one seed's validation accuracy
            was 59% at 250 and 69% at 1.
    """

    _nesterov = False

    def __init__(
        self,
        *,
        batch_norm: bool = False,
        activation: Literal["relu", "sigmoid"] = "relu",
        dropout: float = 0.0,
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: int = 32,
        learning_rate: float = 0.001,
        learning_rate_drops: Sequence[float] = (6 / 7,),
        weight_decay: float = 0.004,
        classifier_decay_factor: float | None = 1.0,
        **training: Any,
    ) -> None:
        check_network_arguments(num_classes, in_channels, image_size, dropout, smallest_image=8)
        check_choice("activation", activation, _ACTIVATIONS)
        network = bn_comparison_net(
            batch_norm, activation, dropout, num_classes, in_channels, image_size
        )
        super().__init__(
            network,
            num_classes=num_classes,
            learning_rate=learning_rate,
            learning_rate_drops=learning_rate_drops,
            weight_decay=weight_decay,
            **training,
        )
        if classifier_decay_factor is None:
            # BatchNorm fixes the features' size, so they cannot make up for a shrunken last layer.
            classifier_decay_factor = 1 if batch_norm else 250
        self.classifier_decay_factor = check_number(
            "classifier_decay_factor", classifier_decay_factor, 0
        )

    @override
    @torch.no_grad()
    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # Not a second parameter group, which the optimiser state of a saved run might lack.
        weight = self.network.get_parameter("classifier.weight")
        if self.classifier_decay_factor != 1 and weight.grad is not None:
            weight.grad.add_(weight, alpha=(self.classifier_decay_factor - 1) * self.weight_decay)
