"""What the manual's code takes for granted: the reader's own model, data and files."""

import bz2
import re
import shlex
from collections import UserDict
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_sdr import NoiseRule, RelativeNoise, WeightNoiseCallback
from tests.cli.commands import REPOSITORY, write_photos
from tests.helpers import quiet_trainer

PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.S | re.M)


def commands(page):
    """Return the arguments of each `lightning-sdr` command, as a shell would pass them."""
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for name, value in re.findall(r"^(\w+)=(\S+)$", script, re.M):
        script = script.replace(f"${name}", value)
    lines = re.findall(r"(?:lightning-sdr|-m lightning_sdr) ([^;\n]*)", script)
    return [shlex.split(line, comments=True) for line in lines]


class Net(LightningModule):
    def __init__(self, lr: float = 0.01, drop_rate: float = 0.5):
        super().__init__()
        self.lr = lr
        self.encoder = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Dropout(drop_rate))
        self.head = nn.Linear(32, 2)

    def forward(self, inputs):
        return self.head(self.encoder(inputs))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def on_train_epoch_end(self):
        # A Trainer with no max_epochs would go on for a thousand.
        self.trainer.should_stop = self.current_epoch == 2

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Data(LightningDataModule):
    def __init__(self):
        super().__init__()
        inputs = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
        self.examples = TensorDataset(inputs, (inputs[:, 0] > 0).long())

    def train_dataloader(self):
        return DataLoader(self.examples, 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.examples, 64)


class Jitter(NoiseRule):
    def __init__(self, size: float):
        self.size = size

    def perturb(self, weight, context):
        return weight + self.size * torch.randn_like(weight)


def readers_objects():
    model, data = Net(), Data()
    x, y = data.examples[:16]
    callback = WeightNoiseCallback(RelativeNoise(0.1))
    quiet_trainer(callback, max_epochs=1).fit(model, data)
    return {
        "__name__": "reader",
        "model": model,
        "data": data,
        "MyModule": Net,
        "MyData": Data,
        "x": x,
        "y": y,
        "batch": x,
        "train_features": data.examples.tensors[0],
        "train_loader": [UserDict({0: x, "image": x})],
        "loss_fn": nn.functional.cross_entropy,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "epoch": 0,
        "callback": callback,
        "evaluate": lambda module: module(x),
    }


def write_readers_files():
    write_photos()
    write_photos(".", splits=["new-photos"])
    Path("one-more.jpg").write_bytes(Path("new-photos/cat/0.png").read_bytes())
    rows = "".join(f"{row % 2} {1 + row % 2}:1 {3 + row % 5}:0.5\n" for row in range(40))
    for name in ("train.bz2", "test.bz2"):
        Path(name).write_bytes(bz2.compress(rows.encode()))
    Path("results.json").write_bytes((REPOSITORY / "tests/fixtures/results-v2.json").read_bytes())
