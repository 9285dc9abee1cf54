"""The standard small image sets, which torchvision downloads and reads."""

import zlib
from abc import abstractmethod
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchvision import datasets
from typing_extensions import override

from lightning_sdr.data.cache import Decoded, cached
from lightning_sdr.data.examples import Examples
from lightning_sdr.data.files import MissingFileError
from lightning_sdr.data.in_memory import InMemoryDataModule


class _TorchvisionDataModule(InMemoryDataModule):
    _dataset: ClassVar[Any]
    # Below `root`: where downloads go, and a glob for the files that are read.
    _download_folder: ClassVar[str] = ""
    _files: ClassVar[str]

    @abstractmethod
    def _urls(self) -> list[str]: ...

    @abstractmethod
    def _open(self, root: Path, split: str) -> Examples[Tensor]: ...

    def _open_both(self, root: Path) -> Decoded:
        splits = {split: self._open(root, split) for split in ("train", "test")}
        return Decoded(splits, self.classes)

    @override
    def prepare_data(self) -> None:
        self._read()

    @override
    def _read(self) -> dict[str, Examples[Tensor]]:
        decoded = cached(self._dataset, sorted(map(str, self.root.glob(self._files))), self._fetch)
        self.classes = list(decoded.classes)
        return decoded.splits

    def _fetch(self) -> Decoded:
        try:
            return self._open_both(self.root)
        except (OSError, RuntimeError, EOFError, HTTPException, zlib.error) as error:
            cause = " ".join(str(error).split())
            raise MissingFileError(
                f"Could not download or read {self._dataset.__name__} ({cause}); download "
                f"{', '.join(self._urls())} yourself into "
                f"{(self.root / self._download_folder).absolute()}."
            ) from error


class _CIFARDataModule(_TorchvisionDataModule):
    in_channels = 3
    _default_size = 32

    @override
    def _urls(self) -> list[str]:
        return [self._dataset.url]

    @override
    def _open(self, root: Path, split: str) -> Examples[Tensor]:
        dataset = self._dataset(root, train=split == "train", download=True)
        self.classes = list(dataset.classes)
        images = torch.from_numpy(dataset.data).permute(0, 3, 1, 2).contiguous()
        return Examples(images, torch.tensor(dataset.targets))


class CIFAR10DataModule(_CIFARDataModule):
    """CIFAR-10: 50,000 training and 10,000 test images, 32×32, in colour."""

    num_classes = 10
    _dataset = datasets.CIFAR10
    _files = "cifar-10-batches-py/*"


class CIFAR100DataModule(_CIFARDataModule):
    """CIFAR-100: 50,000 training and 10,000 test images, 32×32, in colour."""

    num_classes = 100
    _dataset = datasets.CIFAR100
    _files = "cifar-100-python/*"


class _IdxDataModule(_TorchvisionDataModule):
    num_classes = 10
    in_channels = 1
    _default_size = 28

    @override
    def _urls(self) -> list[str]:
        return [self._dataset.mirrors[0] + name for name, _ in self._dataset.resources]

    @override
    def _open(self, root: Path, split: str) -> Examples[Tensor]:
        dataset = self._dataset(root, train=split == "train", download=True)
        self.classes = [name.partition(" - ")[0] for name in dataset.classes]  # "7 - seven"
        return Examples(dataset.data.unsqueeze(1), dataset.targets)

    @override
    def _open_both(self, root: Path) -> Decoded:
        archives = [root / self._download_folder / name for name, _ in self._dataset.resources]
        if not all(map(Path.is_file, archives)):
            return super()._open_both(root)
        # torchvision would download over archives that were compressed anew, as Debian's are.
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, self._download_folder)
            folder.mkdir(parents=True)
            for archive in archives:
                datasets.utils.extract_archive(archive, folder)
            return super()._open_both(Path(scratch))


class MNISTDataModule(_IdxDataModule):
    """MNIST: 60,000 training and 10,000 test images, 28×28, grey."""

    _dataset = datasets.MNIST
    _download_folder = "MNIST/raw"
    _files = "MNIST/raw/*"


class FashionMNISTDataModule(_IdxDataModule):
    """Fashion-MNIST: 60,000 training and 10,000 test images, 28×28, grey."""

    _dataset = datasets.FashionMNIST
    _download_folder = "FashionMNIST/raw"
    _files = "FashionMNIST/raw/*"


class SVHNDataModule(_TorchvisionDataModule):
    """SVHN without its extra set: 73,257 training and 26,032 test images, 32×32, in colour."""

    num_classes = 10
    in_channels = 3
    _default_size = 32
    _dataset = datasets.SVHN
    _files = "*_32x32.mat"

    @override
    def _urls(self) -> list[str]:
        return [self._dataset.split_list[split][0] for split in ("train", "test")]

    @override
    def _open(self, root: Path, split: str) -> Examples[Tensor]:
        dataset = self._dataset(root, split=split, download=True)
        images = torch.from_numpy(dataset.data).contiguous()
        return Examples(images, torch.from_numpy(dataset.labels))
