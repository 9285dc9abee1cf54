"""A user's own classes, which the tests name by class path."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_sdr import NoiseRule


class Regressor(LightningModule):
    def __init__(self, width: int, rate: float = 0.5, notes: Path = Path(), bug: str = ""):
        super().__init__()
        self.save_hyperparameters()
        if bug == "init":
            raise ValueError("a bug of the user's")
        self.net = nn.Sequential(nn.Linear(3, width), nn.Dropout(rate), nn.Linear(width, 1))

    def forward(self, batch):
        return self.net(batch[0])

    def training_step(self, batch, batch_idx):
        if self.hparams.bug == "step":
            raise ValueError("a bug of the user's")
        loss = nn.functional.mse_loss(self(batch), batch[1])
        self.log("mse", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Lines(LightningDataModule):
    def __init__(self, size: int = 32):
        super().__init__()
        x = torch.linspace(-1, 1, 3 * size).view(size, 3)
        self.rows = TensorDataset(x, x.sum(dim=1, keepdim=True))

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=8)


class Interrupt(Callback):
    """Ends the process before batch `STOP_AT` ("epoch,batch"), which is no part of the config."""

    def __init__(self, kill: bool = False):
        self.kill = kill

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if os.environ.get("STOP_AT") == f"{trainer.current_epoch},{batch_idx}":
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise SystemExit(1)


class SaveRankState(Callback):
    """Writes each rank's first noisy weights and last sigma to the working directory."""

    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step == 1:  # The default bound allows no noise before a first step.
            self.drawn = next(pl_module.parameters()).detach().clone()

    def on_train_end(self, trainer, pl_module):
        sigma = next(c.sigma for c in trainer.callbacks if hasattr(c, "sigma"))
        torch.save({"drawn": self.drawn, "sigma": sigma}, f"rank{trainer.global_rank}.pt")


class Signal(Callback):
    """Sends this process the signal `SIGNAL` names before batch `STOP_AT`, or as it is built."""

    def __init__(self):
        self.send_at("start")

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_rank == trainer.world_size - 1:
            self.send_at(f"{trainer.current_epoch},{batch_idx}")

    def on_test_start(self, trainer, pl_module):
        self.send_at("test")

    def send_at(self, moment):
        if os.environ.get("STOP_AT") == moment:
            signal.raise_signal(getattr(signal, os.environ["SIGNAL"]))


class Walker(LightningModule):
    """One weight, which starts at 0 and grows by 1 each epoch. The error is least at 2."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def train_dataloader(self):
        return DataLoader(torch.zeros(1, 1))

    def val_dataloader(self):
        return self.train_dataloader()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def training_step(self, batch, index):
        return -self.weight

    def validation_step(self, batch, index):
        self.log("error", (self.weight - 2).abs())


class Sorter(LightningModule):
    def __init__(self, outputs: int = 2):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, outputs))

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Shrink(NoiseRule):
    def __init__(self, factor: float):
        self.factor = factor

    def perturb(self, weight, context):
        return weight * self.factor
