"""A BatchNorm convnet on all of CIFAR-10: python -m results.low_bit.convnet"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sdr import refresh_batch_norm
from lightning_sdr.data import ImageFolderDataModule
from lightning_sdr.models import LitSmallConvNet
from results.low_bit.rounding import TorchaoTask

BATCH, EPOCH = 100, 450
Batch = tuple[Tensor, Tensor]


class Cifar(TorchaoTask):
    name, part, bfloat16 = "convnet", "", True
    first_steps, first_rate = 15 * EPOCH, 0.1
    further_steps, rates = 2 * EPOCH, (0.003, 0.01, 0.03)

    @cached_property
    def splits(self) -> dict[str, Batch]:
        data = ImageFolderDataModule(root="data/cifar10", val_fraction=0.1)
        data.setup("fit")
        loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
        whole = (tuple(map(torch.cat, zip(*loader, strict=True))) for loader in loaders)
        return {
            split: (images.contiguous(memory_format=torch.channels_last), labels)
            for split, (images, labels) in zip(("train", "validation", "test"), whole, strict=True)
        }

    def new_model(self) -> nn.Module:
        return LitSmallConvNet().network

    def optimizer(self, model: nn.Module, rate: float) -> Optimizer:
        return torch.optim.SGD(model.parameters(), rate, 0.9, weight_decay=5e-4, nesterov=True)

    def batches(self, seed: int) -> Iterator[Batch]:
        images, labels = self.splits["train"]
        generator = torch.Generator().manual_seed(seed)
        while True:
            for at, rows in enumerate(
                torch.randperm(len(labels), generator=generator).split(BATCH)
            ):
                yield images[rows].flip(3) if at % 2 else images[rows], labels[rows]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]).float(), batch[1])

    def calibrate(self, model: nn.Module) -> None:
        refresh_batch_norm(model, self.batches(seed=0), max_batches=30)

    def score(self, model: nn.Module, split: str) -> float:
        images, labels = self.splits[split]
        guesses = torch.cat([model(some).argmax(1) for some in images.split(BATCH)])
        return 100 * int((guesses != labels).sum()) / len(labels)


if __name__ == "__main__":
    task = Cifar()
    task.compare(task.arms(True), digits=1)
