"""Small files in the real formats of the image sets. Each writer returns what it wrote."""

import pickle
import struct
from urllib.error import URLError

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision import datasets

from lightning_sdr.data import ImageFolderDataModule, ImageNetDataModule


def _random_split(count, shape, classes):
    pixels = np.random.default_rng(count).integers(0, 256, (count, *shape), dtype=np.uint8)
    return pixels, np.arange(count) % classes


def write_image_folder(root, counts=None, classes=("cat", "dog", "eel"), size=8):
    written = {}
    for split, count in (counts or {"train": 30, "test": 9}).items():
        written[split] = _random_split(count, (3, size, size), len(classes))
        for number, (pixels, label) in enumerate(zip(*written[split], strict=True)):
            folder = root / split / classes[label]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / f"{number:03}.png")
    return written


def _write_idx(root, name):
    folder = root / name / "raw"
    folder.mkdir(parents=True, exist_ok=True)
    written = {
        "train": _random_split(30, (1, 28, 28), 10),
        "test": _random_split(9, (1, 28, 28), 10),
    }
    for prefix, (pixels, labels) in zip(("train", "t10k"), written.values(), strict=True):
        header = struct.pack(">4i", 2051, len(labels), 28, 28)
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        header = struct.pack(">2i", 2049, len(labels))
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(header + bytes(labels.tolist()))
    return written


def _write_cifar(root, dataset, label_key, classes):
    folder = root / dataset.base_folder
    folder.mkdir(parents=True, exist_ok=True)
    written = {}
    for split, files, count in (("train", dataset.train_list, 30), ("test", dataset.test_list, 9)):
        pixels, labels = written[split] = _random_split(count, (3, 32, 32), classes)
        for (name, _), rows in zip(files, np.split(np.arange(count), len(files)), strict=True):
            entry = {"data": pixels[rows].reshape(len(rows), -1), label_key: labels[rows].tolist()}
            (folder / name).write_bytes(pickle.dumps(entry))
    names = {dataset.meta["key"]: list(map(str, range(classes)))}
    (folder / dataset.meta["filename"]).write_bytes(pickle.dumps(names))
    return written


def _write_svhn(root):
    root.mkdir(parents=True, exist_ok=True)
    written = {
        "train": _random_split(30, (3, 32, 32), 10),
        "test": _random_split(9, (3, 32, 32), 10),
    }
    for split, (pixels, labels) in written.items():
        content = {"X": pixels.transpose(2, 3, 1, 0), "y": np.where(labels, labels, 10)[:, None]}
        scipy.io.savemat(root / f"{split}_32x32.mat", content)
    return written


def write_torchvision_sets(root):
    """Write all five sets into one root. Read them under `work_offline`."""
    return {
        "CIFAR10": _write_cifar(root, datasets.CIFAR10, "labels", 10),
        "CIFAR100": _write_cifar(root, datasets.CIFAR100, "fine_labels", 100),
        "MNIST": _write_idx(root, "MNIST"),
        "FashionMNIST": _write_idx(root, "FashionMNIST"),
        "SVHN": _write_svhn(root),
    }


def work_offline(monkeypatch):
    """Make torchvision accept any file whatever its checksum, and fail every download."""

    def refuse(*args, **kwargs):
        raise URLError("no network in tests")

    monkeypatch.setattr(datasets.utils, "check_md5", lambda *args, **kwargs: True)
    monkeypatch.setattr(datasets.utils, "_get_redirect_url", refuse)
    monkeypatch.setattr(datasets.utils, "_urlretrieve", refuse)
    monkeypatch.setattr("urllib.request.urlopen", refuse)


def whole(batches):
    """Return all the images and all the labels of one pass."""
    return tuple(map(torch.cat, zip(*batches, strict=True)))


BOTH = pytest.mark.parametrize("data_class", [ImageFolderDataModule, ImageNetDataModule])


def opened(root, data_class=ImageFolderDataModule, **options):
    if data_class is ImageNetDataModule:
        options.setdefault("num_workers", 0)
    data = data_class(root=str(root), **{"image_size": 8, "normalization": "unit"} | options)
    data.setup("fit")
    return data
