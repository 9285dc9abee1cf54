"""An epoch of augmented CIFAR-sized batches, against torchvision's per-image transforms."""

from collections.abc import Iterable, Iterator

import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.harness import Row, interleave, ratio
from lightning_sdr.data.images import Examples
from lightning_sdr.data.in_memory import InMemoryDataModule

BATCH_SIZE = 100


class RandomImages(InMemoryDataModule):
    num_classes = 10
    in_channels = 3
    _default_size = 32

    def __init__(self, count: int, **options: object) -> None:
        super().__init__(val_fraction=0, **options)
        images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
        self.examples = Examples(images, torch.randint(10, (count,)))

    def _read(self) -> dict[str, Examples[Tensor]]:
        return {"train": self.examples, "test": self.examples}


class PerImage(Dataset):
    """What `torchvision.datasets.CIFAR10` does for each item, with the usual transforms."""

    def __init__(self, examples: Examples[Tensor]) -> None:
        self.pixels = examples.images.permute(0, 2, 3, 1).contiguous().numpy()
        self.labels = examples.labels.tolist()
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.5] * 3, [0.25] * 3),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def _epoch(loader: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> None:
    for images, labels in loader:
        images.to(device), labels.to(device)


def run(device: torch.device, count: int = 50_000) -> Iterator[Row]:
    data = RandomImages(count, batch_size=BATCH_SIZE, augment=True)
    data.trainer = Trainer(accelerator=device.type, devices=1, barebones=True)
    data.setup("fit")
    ours = data.train_dataloader()
    theirs = DataLoader(PerImage(data.examples), batch_size=BATCH_SIZE, shuffle=True)
    works = {"ours": lambda: _epoch(ours, device), "theirs": lambda: _epoch(theirs, device)}
    times = interleave(works, device, rounds=3)
    yield Row(
        f"An epoch of {count:,} augmented 32×32 images: times faster than torchvision's transforms",
        ratio(times["theirs"], times["ours"], digits=1),
        "at least 10×",
    )
