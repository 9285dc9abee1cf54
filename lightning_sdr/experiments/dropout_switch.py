"""Finding and switching off the dropout in a user's model."""

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.nn.modules.dropout import _DropoutNd
from typing_extensions import override


def _rate_attribute(module: nn.Module) -> str | None:
    if isinstance(module, _DropoutNd):
        return "p"
    return "dropout" if isinstance(module, nn.MultiheadAttention | nn.RNNBase) else None


def dropout_rates(model: nn.Module) -> dict[str, float]:
    """Return the rate of each module that drops anything."""
    return {
        name: rate
        for name, module in model.named_modules()
        if (attribute := _rate_attribute(module)) and (rate := getattr(module, attribute))
    }


class DropoutOff(Callback):
    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for module in pl_module.modules():
            if attribute := _rate_attribute(module):
                setattr(module, attribute, 0.0)
