"""A user's regression task, which knows nothing of this package."""

import os
import signal
import subprocess
import time
from pathlib import Path
from uuid import uuid4

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

# What the modules did, in order: (event, module, detail).
EVENTS = []


class Regressor(LightningModule):
    def __init__(self, rate: float = 0.5, lr: float = 0.05, batch_norm: bool = False):
        super().__init__()
        self.rate, self.lr = rate, lr
        self.norm = nn.BatchNorm1d(4) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(rate)
        self.network = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), self.dropout, nn.Linear(16, 1))

    def forward(self, inputs):
        return self.network(self.norm(inputs)).squeeze(1)

    def on_train_start(self):
        EVENTS.append(("fit", self, self.network[0].weight.detach().clone()))

    def on_train_epoch_start(self):
        EVENTS.append(("epoch", self, self.current_epoch))
        if Path(f"interrupt-{self.rate}-{self.current_epoch}").exists():
            raise InterruptedError
        if (order := Path(f"kill-{self.rate}-{self.current_epoch}")).exists():
            order.unlink()
            if job := os.environ.get("SLURM_JOB_ID"):
                task = os.environ.get("SLURM_ARRAY_TASK_ID")
                name = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}" if task else job
                subprocess.run(["scancel", name], check=True)
                time.sleep(10)
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        if Path("epochs").is_dir():  # Other processes' epochs, which EVENTS cannot show.
            Path("epochs", f"{self.rate}-{self.current_epoch}-{uuid4()}").touch()

    def training_step(self, batch, batch_idx):
        EVENTS.append(("batch", self, batch[0]))
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_mse", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_mse", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


class Untestable(Regressor):
    test_step = None


class Pretrained(Regressor):
    """Its first layer is the same under every seed, as a loaded one is."""

    def __init__(self):
        super().__init__()
        self.network[0].weight.data = torch.linspace(-1, 1, 64).reshape(16, 4)


class Walker(LightningModule):
    """One weight, which starts at 0 and grows by `pace` each epoch. The error is least at 2."""

    def __init__(self, pace: float = 1.0, test_name: str = "test/error"):
        super().__init__()
        self.pace, self.test_name = pace, test_name
        self.weight = nn.Parameter(torch.zeros(1, 1))

    def train_dataloader(self):
        return DataLoader(torch.zeros(1, 1))

    val_dataloader = test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.pace)

    def on_train_start(self):
        EVENTS.append(("fit", self, [type(one).__name__ for one in self.trainer.callbacks]))

    def training_step(self, batch, index):
        return -self.weight.sum()

    def validation_step(self, batch, index):
        self.log("val/error", (self.weight.sum() - 2).abs())

    def test_step(self, batch, index):
        EVENTS.append(("tested", self, self.weight.item()))
        self.log(self.test_name, (self.weight.sum() - 2).abs())


class TwoRates(Regressor):
    def __init__(self, rate: float = 0.5):
        super().__init__(rate)
        self.norm = nn.Dropout(0.1)


class NormInside(Regressor):
    def __init__(self):
        super().__init__(rate=0.0)
        self.network[1] = nn.BatchNorm1d(16)


class FrozenNorm(Regressor):
    def __init__(self):
        super().__init__(batch_norm=True)
        self.norm.running_var.fill_(9.0)
        self.norm.eval().num_batches_tracked.fill_(7)


class Likelihood(Regressor):
    """Raises as soon as its output is NaN."""

    def training_step(self, batch, batch_idx):
        return -torch.distributions.Normal(self(batch[0]), 1.0).log_prob(batch[1]).mean()


class Logging(Regressor):
    def on_train_start(self):
        self.logger.log_hyperparams({"folder": Path(self.trainer.log_dir).name})


class Saving(Regressor):
    """Brings its own checkpoint callback, and saves by hand too."""

    def configure_callbacks(self):
        return ModelCheckpoint("models", "best", save_last="link", enable_version_counter=False)

    def on_train_end(self):
        self.trainer.save_checkpoint("models/best.ckpt")


class Points(Dataset):
    def __init__(self, seed, size, jitter=0.0):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.targets = self.inputs.sum(1)
        self.jitter = jitter

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = self.jitter * torch.randn(4) if self.jitter else 0
        return self.inputs[index] + noise, self.targets[index]


class Sums(LightningDataModule):
    def __init__(self, jitter: float = 0.01, notes: Path | None = None, workers: int = 0):
        super().__init__()
        self.jitter, self.workers = jitter, workers

    def train_dataloader(self):
        points = Points(0, 48, self.jitter)
        return DataLoader(points, batch_size=16, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(Points(1, 32), batch_size=32)

    def test_dataloader(self):
        EVENTS.append(("test", self, None))
        return DataLoader(Points(2, 32), batch_size=32)


class SplitAtRandom(LightningDataModule):
    """Splits with the global generator, in the fit's setup alone or in every stage's."""

    def __init__(self, every_stage: bool = False):
        super().__init__()
        self.every_stage = every_stage

    def setup(self, stage):
        if stage == "fit" or self.every_stage:
            self.parts = random_split(Points(0, 64), [32, 16, 16])
            EVENTS.append(("split", self, [part.indices for part in self.parts]))

    def train_dataloader(self):
        return DataLoader(self.parts[0], batch_size=16)

    def val_dataloader(self):
        return DataLoader(self.parts[1], batch_size=16)

    def test_dataloader(self):
        return DataLoader(self.parts[2], batch_size=16)


class Slices(Callback):
    """Sends SIGTERM, as `timeout` does, in a second epoch, if told to."""

    def on_train_batch_start(self, trainer, module, batch, index):
        EVENTS.append(("step", module, trainer.current_epoch))
        if trainer.current_epoch == 1 and (order := Path("time-is-up")).exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGTERM)
