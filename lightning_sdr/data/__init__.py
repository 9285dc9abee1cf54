"""LightningDataModules whose batches continue exactly when a run resumes."""

from lightning_sdr.data.digits import DigitsDataModule
from lightning_sdr.data.image_folder import ImageFolderDataModule
from lightning_sdr.data.imagenet import ImageNetDataModule
from lightning_sdr.data.libsvm import LibSVMDataModule
from lightning_sdr.data.parity import ParityDataModule
from lightning_sdr.data.torchvision_sets import (
    CIFAR10DataModule,
    CIFAR100DataModule,
    FashionMNISTDataModule,
    MNISTDataModule,
    SVHNDataModule,
)

__all__ = [
    "CIFAR10DataModule",
    "CIFAR100DataModule",
    "DigitsDataModule",
    "FashionMNISTDataModule",
    "ImageFolderDataModule",
    "ImageNetDataModule",
    "LibSVMDataModule",
    "MNISTDataModule",
    "ParityDataModule",
    "SVHNDataModule",
]
