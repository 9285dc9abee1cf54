"""What the `analog` overlay does to a pre-trained ResNet-18: python results/analog-overlay/run.py

It trains on 600 of scikit-learn's digits at 40×40, and validates and tests on about 600 others
each. The accuracies go to runs.json, beside this file.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

from lightning_sdr import AnalogNoise, WeightNoise
from lightning_sdr.recipes import build, resolve

SEEDS, DRAWS = range(3), 5
SPLITS = {"train": range(600), "val": range(600, 1200), "test": range(1200, 1797)}
LAST_STAGE = "--model.frozen_share 0.25 --model.learning_rate 0.001"
ARMS = {
    "plain": LAST_STAGE,
    "plain, all layers": "",
    "analog, frozen": f"--config analog {LAST_STAGE}",
    "analog, all layers": "--config analog",
}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def write_images(root):
    digits = load_digits()
    for split, rows in SPLITS.items():
        for row in rows:
            (folder := root / split / str(digits.target[row])).mkdir(parents=True, exist_ok=True)
            pixels = (digits.images[row] * 255 / 16).astype("uint8")
            Image.fromarray(pixels).resize((40, 40)).convert("RGB").save(folder / f"{row}.png")


@torch.no_grad()
def accuracy(model, batches):
    hits = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    return 100 * hits.float().mean().item()


def scores(root, flags, seed):
    line = f"--config pretrained {flags} --data.image_size 40 --seed_everything {seed}"
    run = build(resolve([*line.split(), f"--data.root={root}"]), **QUIET)
    run.trainer.fit(run.model, run.data)
    run.data.setup("test")
    chip, found = WeightNoise(run.model.eval(), rule=AnalogNoise(0.03), frozen=True, seed=99), {}
    for split in ("val", "test"):
        loader = getattr(run.data, f"{split}_dataloader")()
        batches = [run.data.on_after_batch_transfer(batch, 0) for batch in loader]
        noisy = []
        for _ in range(DRAWS):
            with chip.sampled():
                noisy.append(accuracy(run.model, batches))
        found |= {split: accuracy(run.model, batches), f"{split}, on the chip": np.mean(noisy)}
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_images(root := Path(folder))
        runs = {arm: [scores(root, flags, seed) for seed in SEEDS] for arm, flags in ARMS.items()}
    Path(__file__).with_name("runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    for arm, own in runs.items():
        for name in own[0]:
            values = [run[name] for run in own]
            print(f"{arm}; {name}: {np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}")


if __name__ == "__main__":
    main()
