"""`LitMLP` trained by IVON, a peer to compare against. It needs `pip install ivon-opt`."""

from collections.abc import Sequence

import torch
from ivon import IVON
from torch import Tensor

from lightning_sdr.models import LitMLP


class IvonMLP(LitMLP):
    def __init__(
        self, learning_rate: float = 0.1, sample_size: float = 5000, weight_decay: float = 1e-4
    ) -> None:
        super().__init__(image_size=14, learning_rate=learning_rate, weight_decay=weight_decay)
        self.sample_size = sample_size
        self.automatic_optimization = False

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        optimizer = self.optimizers()
        with optimizer.optimizer.sampled_params(train=True):
            optimizer.zero_grad()
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(loss)
        optimizer.step(closure=loss.detach)  # IVON sums what Lightning's closure returns.
        self.lr_schedulers().step()
        return loss

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = IVON(
            self.parameters(),
            lr=self.learning_rate,
            ess=self.sample_size,
            weight_decay=self.weight_decay,
        )
        steps = self.trainer.estimated_stepping_batches
        drops = [round(share * steps) for share in self.learning_rate_drops]
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, drops)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}
