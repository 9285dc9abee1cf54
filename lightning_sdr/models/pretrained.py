"""A pre-trained timm backbone under a new classifier."""

import math
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from typing_extensions import override

from lightning_sdr._archives import check_intact
from lightning_sdr._checks import check_number
from lightning_sdr.data.backbones import find_backbone, import_timm
from lightning_sdr.data.files import MissingFileError
from lightning_sdr.models.arguments import check_network_arguments
from lightning_sdr.models.classifier import ImageClassifier

_WARM_UP_SHARE = 0.1
# The classifier has everything to learn, and the backbone little.
_CLASSIFIER_PACE = 10


def _features(name: str, weights: bool | str, **options: Any) -> Any:
    if isinstance(weights, str):
        if not Path(weights).expanduser().is_file():
            raise MissingFileError(f"weights must be true, false or a file, got {weights!r}.")
        check_intact(Path(weights).expanduser())
        options["pretrained_cfg_overlay"] = {"file": str(Path(weights).expanduser())}
    timm = import_timm()
    try:
        return timm.create_model(name, pretrained=bool(weights), num_classes=0, **options)
    except Exception as error:  # The hub, its HTTP client and each file format have their own.
        if not weights:
            raise
        source = weights if isinstance(weights, str) else "the Hugging Face hub"
        raise MissingFileError(
            f"Cannot load the weights of {name} from {source} ({' '.join(str(error).split()):.200}"
            "); `weights` can name a copy of its model.safetensors."
        ) from None


def _freeze_start(backbone: nn.Module, share: float) -> None:
    left = share * sum(parameter.numel() for parameter in backbone.parameters())
    for parameter in backbone.parameters():
        left -= parameter.numel()
        parameter.requires_grad_(left < 0)


class LitPretrained(ImageClassifier):
    """A timm model with dropout and a new linear classifier, fine-tuned by AdamW.

    Args:
        backbone: The model's name in timm. Give the DataModule the same, for its preprocessing.
        weights: True downloads the pre-trained weights, a path reads them, false starts at random.
        frozen_share: The share of the backbone's weights, from its input on, that is not trained.
        freeze_batch_norm: Keep BatchNorm's pre-trained statistics.
        image_size: By default, the backbone's own.
        learning_rate: The backbone's peak rate; the classifier's is ten times that. It rises
            over the first tenth of the run, and falls along a cosine.
    """

    _fixed = ("learning_rate_drops", "momentum")

    def __init__(
        self,
        *,
        backbone: str = "resnet18.a1_in1k",
        weights: bool | str = True,
        frozen_share: float = 0.25,
        freeze_batch_norm: bool = True,
        dropout: float = 0.0,
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: int | None = None,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        channels_last: bool = True,
        compile_network: bool = False,
    ) -> None:
        own = find_backbone(backbone)
        image_size = own.image_size if image_size is None else image_size
        check_network_arguments(num_classes, in_channels, image_size, dropout, smallest_image=32)
        check_number("frozen_share", frozen_share, 0, 1)
        size = {"img_size": image_size} if own.fixed_size else {}
        features = _features(backbone, weights, in_chans=in_channels, **size)
        _freeze_start(features, frozen_share)
        # The heads that have a hidden layer keep it.
        width = getattr(features, "head_hidden_size", None) or features.num_features
        classifier = nn.Linear(width, num_classes)
        # A random one would send the backbone large, meaningless gradients at first.
        nn.init.zeros_(classifier.weight)
        nn.init.zeros_(classifier.bias)
        super().__init__(
            nn.Sequential(
                OrderedDict(backbone=features, dropout=nn.Dropout(dropout), classifier=classifier)
            ),
            num_classes=num_classes,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            channels_last=channels_last,
            compile_network=compile_network,
        )
        self.freeze_batch_norm = freeze_batch_norm

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        for layer in self.network.modules():
            if self.freeze_batch_norm and isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()

    @override
    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        backbone, _, classifier = (list(part.parameters()) for part in self.network.children())
        groups: list[dict[str, Any]] = [
            {"params": backbone},
            {"params": classifier, "lr": _CLASSIFIER_PACE * self.learning_rate},
        ]
        optimizer = torch.optim.AdamW(groups, self.learning_rate, weight_decay=self.weight_decay)
        steps = self.trainer.estimated_stepping_batches

        def share_of_peak(step: int) -> float:
            if not 0 < steps < math.inf:
                return 1.0
            warm_up = min(1.0, (step + 1) / (_WARM_UP_SHARE * steps))
            return warm_up * (1 + math.cos(math.pi * step / steps)) / 2

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # The checkpoint holds every weight, so loading it needs no download.
        key = self.CHECKPOINT_HYPER_PARAMS_KEY
        checkpoint[key] = {**checkpoint[key], "weights": False}
