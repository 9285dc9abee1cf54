"""Records the test error during training, for plots like the dropout paper's."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class TestErrorCurve(Callback):
    """Logs `test_error` at each validation. No setting is chosen by it."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        with trainer.precision_plugin.forward_context():
            wrong = [
                pl_module(images.to(pl_module.device)).argmax(1).cpu() != labels.cpu()
                for images, labels in trainer.datamodule.test_dataloader()
            ]
        pl_module.log("test_error", torch.cat(wrong).float().mean())
