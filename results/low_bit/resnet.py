"""The `pretrained` recipe's ResNet-18 on some of CIFAR-10, for onnx_table.py."""

import json
import random
import shutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.bench_onnx import IMAGE_SHAPES, STATIC, STOCK, Inputs, image_rivals, images
from lightning_sdr import Rounding, cli, to_onnx
from lightning_sdr.data import ImageFolderDataModule
from lightning_sdr.models import LitPretrained
from results.low_bit.ledger import Ledger
from results.low_bit.onnx_study import OnnxStudy
from results.low_bit.task import PLAIN

CIFAR, BACKBONE, SIDE = Path("data/cifar10"), "resnet18.a1_in1k", 128
# Of each class.
TRAIN, TEST = 200, 500
CALIBRATION_BATCHES = 10
RULE = {"bits": 4, "grid": "signed", "scale_gradient": True}
ROUNDING = {"weight_noise": {"rule": {"class_path": "lightning_sdr.Rounding", "init_args": RULE}}}
ARMS = {PLAIN: [], "Rounding": ["--config", "rounding", "--config", json.dumps(ROUNDING)]}


def sample(kind: Path, count: int) -> list[Path]:
    """At random, because the files' names sort them by breed or make."""
    return random.Random(0).sample(sorted(kind.iterdir()), count)


class ResNet(OnnxStudy):
    ledger, rivals, widths = Ledger("resnet"), (STOCK, STATIC), (4,)

    def photos(self) -> Path:
        if not (root := self.ledger.place("photos")).exists():
            for kind in (CIFAR / "train").iterdir():
                for split, count in ("train", TRAIN), ("test", TEST):
                    (folder := root / split / kind.name).mkdir(parents=True)
                    for file in sample(CIFAR / split / kind.name, count):
                        shutil.copy(file, folder)
        return root

    @cached_property
    def data(self) -> ImageFolderDataModule:
        root = str(self.photos())
        data = ImageFolderDataModule(
            root=root, backbone=BACKBONE, image_size=SIDE, batch_size=20, val_fraction=0
        )
        data.setup("fit")
        return data

    def trained(self, arm: str, seed: int) -> nn.Module:
        root = self.ledger.place(arm, seed)
        if not (root / "done").exists():
            shutil.rmtree(root, ignore_errors=True)
            flags = {
                "seed_everything": seed,
                "model.backbone": BACKBONE,
                "model.frozen_share": 0,
                "model.learning_rate": 3e-4,
                "data.val_fraction": 0,
                "data.root": self.photos(),
                "data.image_size": SIDE,
                "trainer.max_epochs": 6,
                "trainer.precision": "bf16-mixed",
                "trainer.limit_val_batches": 0,
                "trainer.limit_test_batches": 0,
                "trainer.enable_progress_bar": False,
                "trainer.default_root_dir": root,
            }
            options = [f"--{name}={value}" for name, value in flags.items()]
            cli.main(["fit", "--config", "pretrained", *ARMS[arm], *options])
            (root / "done").touch()
        (checkpoint,) = root.glob("*/version_0/checkpoints/last.ckpt")
        return LitPretrained.load_from_checkpoint(checkpoint, channels_last=False).network.eval()

    def write_rivals(self, files: Mapping[str, Path], seed: int) -> None:
        model = self.trained(PLAIN, seed)
        torch.manual_seed(seed)
        batches = islice(self.data.train_dataloader(), CALIBRATION_BATCHES)
        image_rivals(model, files, images(2, SIDE), [(batch,) for batch, _ in batches])

    def write_ours(self, file: Path, bits: int, trained: bool, seed: int) -> None:
        model = self.trained("Rounding" if trained else PLAIN, seed)
        to_onnx(model, Rounding(**RULE), file, images(2, SIDE), dynamic_shapes=IMAGE_SHAPES)

    def test_batches(self) -> Iterator[tuple[Inputs, Tensor]]:
        return (((batch,), labels) for batch, labels in self.data.test_dataloader())

    def timed_inputs(self, batch: int) -> Inputs:
        return images(batch, SIDE)
