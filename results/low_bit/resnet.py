"""The `pretrained` recipe at 4 bits, as ONNX: python -m results.low_bit.resnet"""

import csv
import json
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from lightning_sdr import cli
from results.low_bit.ledger import Figures, Ledger, megabytes
from results.low_bit.study import SEEDS

CIFAR = Path("data/cifar10")
# Of each class.
TRAIN, VALIDATION, TEST = 200, 100, 500
GENTLE = {"model.frozen_share": 0, "model.learning_rate": 3e-4}
SETTINGS = {
    "last stage": {"model.frozen_share": 0.25},
    "all layers": {"model.frozen_share": 0},
    "all layers and BatchNorm": {"model.frozen_share": 0, "model.freeze_batch_norm": False},
    "all layers gently": GENTLE,
    "all layers gently and longer": GENTLE | {"trainer.max_epochs": 6},
}
RULE = {"bits": 4, "group_size": 32, "grid": "signed", "scale_gradient": True}
# Groups of 32 do not divide the first layer's three input channels.
ROUNDING = {
    "rule": {"class_path": "lightning_sdr.Rounding", "init_args": RULE},
    "exclude": ["*backbone.conv1.*"],
}
ARMS = {
    "Plain training": [],
    "Rounding": ["--config", "rounding", "--config", json.dumps({"weight_noise": ROUNDING})],
}
ledger = Ledger("resnet")


def command(*words: object) -> None:
    cli.main(list(map(str, words)))


def sample(kind: Path, count: int) -> list[Path]:
    """At random, because the files' names sort them by breed or make."""
    return random.Random(0).sample(sorted(kind.iterdir()), count)


def photos() -> Path:
    if not (root := ledger.place("photos")).exists():
        for kind in (CIFAR / "train").iterdir():
            for at, file in enumerate(sample(kind, TRAIN + VALIDATION)):
                folder = root / ("train" if at < TRAIN else "val") / kind.name
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder)
    return root


def fitted(root: Path, arm: str, own_flags: dict[str, object]) -> Path:
    if not (root / "done").exists():
        shutil.rmtree(root, ignore_errors=True)
        flags = {
            "data.root": photos(),
            "data.image_size": 128,
            "trainer.precision": "bf16-mixed",
            "trainer.limit_val_batches": 0,
            "trainer.enable_progress_bar": False,
            "trainer.default_root_dir": root,
        } | own_flags
        options = [f"--{name}={value}" for name, value in flags.items()]
        command("fit", "--config", "pretrained", *ARMS[arm], *options)
        (root / "done").touch()
    return next(root.glob("*/version_0"))


def trained(arm: str, setting: str, seed: int) -> Path:
    flags = SETTINGS[setting] | {"seed_everything": seed}
    return fitted(ledger.place(arm, setting, seed), arm, flags)


def validation_error(arm: str, setting: str) -> float:
    run = trained(arm, setting, SEEDS[0])
    command("predict", run, photos() / "val", "--output", output := run / "validation.csv")
    rows = csv.DictReader(output.read_text("utf-8").splitlines())
    return 100 * np.mean([Path(row["path"]).parent.name != row["class"] for row in rows])


def tuned(arm: str, seed: int) -> Path:
    setting = ledger.best(arm, SETTINGS, partial(validation_error, arm))
    return trained(arm, setting, seed)


def exported_figures(run: Path) -> Figures:
    if not (file := run / "model.onnx").exists():
        command("export", run, "--output", file)
    about = json.loads(Path(f"{file}.json").read_text("utf-8"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    side, size = about["shorter_side"], about["image_size"]
    edge, resampling = round((side - size) / 2), Image.Resampling[about["interpolation"].upper()]

    def pixels(path: Path) -> np.ndarray:
        image = Image.open(path).convert("RGB").resize((side, side), resampling)
        return np.asarray(image)[edge : edge + size, edge : edge + size].transpose(2, 0, 1)

    wrong = []
    for label, kind in enumerate(about["classes"]):
        images = np.stack([pixels(path) for path in sample(CIFAR / "test" / kind, TEST)])
        for batch in np.split(images, TEST // 50):
            wrong += list(session.run(None, {"images": batch})[0].argmax(1) != label)
    return {"error": 100 * np.mean(wrong), "megabytes": megabytes(file)}


def rounded_afterwards(seed: int) -> Path:
    """One step too small to move a weight gives the plain model a run that `export` rounds."""
    flags = {"model.learning_rate": 1e-20, "trainer.max_steps": 1}
    start = {"start_from": tuned("Plain training", seed)}
    return fitted(ledger.place("afterwards", seed), "Rounding", flags | start)


def test(seed: int) -> None:
    ledger.test("Rounded afterwards", seed, lambda: exported_figures(rounded_afterwards(seed)))
    for arm in ARMS:
        ledger.test(arm, seed, lambda arm=arm: exported_figures(tuned(arm, seed)))


if __name__ == "__main__":
    for seed in SEEDS:
        test(seed)
    ledger.print_table("error", "megabytes")
