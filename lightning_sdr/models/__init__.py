"""The papers' models, two small ones and timm's, as LightningModules."""

from lightning_sdr.models.bn_comparison import LitBNComparisonNet
from lightning_sdr.models.convnet import LitConvNet
from lightning_sdr.models.densenet import LitDenseNet
from lightning_sdr.models.densenet121 import LitDenseNet121
from lightning_sdr.models.logistic import LitLogisticRegression
from lightning_sdr.models.mlp import LitMLP
from lightning_sdr.models.parity import LitParityNet
from lightning_sdr.models.pretrained import LitPretrained
from lightning_sdr.models.small_convnet import LitSmallConvNet

__all__ = [
    "LitBNComparisonNet",
    "LitConvNet",
    "LitDenseNet",
    "LitDenseNet121",
    "LitLogisticRegression",
    "LitMLP",
    "LitParityNet",
    "LitPretrained",
    "LitSmallConvNet",
]
