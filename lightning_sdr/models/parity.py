"""The network of Hanson's parity experiment."""

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sdr._checks import check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.models.arguments import MAX_WIDTH
from lightning_sdr.models.classifier import ImageClassifier

_MAX_BITS = 1024


class LitParityNet(ImageClassifier):
    """One layer of sigmoid units and one output, trained by SGD with classical momentum.

    Args:
        num_bits: Length of an input pattern.
        hidden_units: Sigmoid units. As many as there are bits is the classic, hard size.
        learning_rate: The fixed step size.
        init_scale: Weights and biases start uniform between minus and plus this.
    """

    _nesterov = False
    _fixed = (
        "num_classes",
        "learning_rate_drops",
        "weight_decay",
        "channels_last",
        "compile_network",
    )

    def __init__(
        self,
        *,
        num_bits: int = 4,
        hidden_units: int = 4,
        learning_rate: float = 1.0,
        momentum: float = 0.9,
        init_scale: float = 1.0,
    ) -> None:
        network = nn.Sequential(
            nn.Linear(
                check_integer("num_bits", num_bits, 2, _MAX_BITS),
                check_integer("hidden_units", hidden_units, 1, MAX_WIDTH),
            ),
            nn.Sigmoid(),
            nn.Linear(hidden_units, 1),
            # The one output is the log-odds of odd parity, so even parity's logit is 0.
            nn.ZeroPad1d((1, 0)),
        )
        scale = check_number("init_scale", init_scale, 0)
        with torch.no_grad():
            for parameter in network.parameters():
                parameter.uniform_(-1, 1).mul_(scale)
        super().__init__(
            network,
            num_classes=2,
            learning_rate=learning_rate,
            learning_rate_drops=(),
            momentum=momentum,
            weight_decay=0.0,
        )
        self.num_bits = num_bits

    @override
    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of even and odd parity."""
        if images.shape[-1] != self.num_bits:
            raise RefusalError(
                f"num_bits is {self.num_bits}, but the data has {images.shape[-1]} bits a pattern."
            )
        return super().forward(images)
