"""Test error after lasting noise, with three ways to treat BatchNorm's statistics.

python results/batch-norm-settling/run.py data/cifar10

The ways share each seed's run up to its last epoch. The errors go to runs.json, beside this file.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy import stats

from lightning_sdr import StochasticDeltaRule, refresh_batch_norm
from lightning_sdr.data import ImageFolderDataModule
from lightning_sdr.models import LitSmallConvNet

EPOCHS, SEEDS = 40, range(5)
QUIET = {"devices": 1, "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def errors(data, seed, folder):
    def train(settle_batches, ckpt_path=None):
        seed_everything(seed, verbose=False)
        model = LitSmallConvNet(learning_rate=0.1, weight_decay=0.001, channels_last=True)
        noise = StochasticDeltaRule(noise_ratio=0.3, max_ratio=None, settle_batches=settle_batches)
        saver = ModelCheckpoint(folder, "before", every_n_epochs=EPOCHS - 1)
        trainer = Trainer(max_epochs=EPOCHS, callbacks=[noise, saver], **QUIET)
        trainer.fit(model, data, ckpt_path=ckpt_path)
        return model

    def error(model):
        (scores,) = Trainer(enable_checkpointing=False, **QUIET).test(model, data, verbose=False)
        return 100 * (1 - scores["test/accuracy"])

    model = train(settle_batches=0)
    batches = list(data.train_dataloader())
    found = {"left as they are": error(model)}
    refresh_batch_norm(model, batches, max_batches=50)
    found["measured again"] = error(model)
    found["settled"] = error(train(settle_batches=30, ckpt_path=f"{folder}/before.ckpt"))
    return found


def main():
    data = ImageFolderDataModule(
        root=sys.argv[1], image_size=16, train_size=4000, val_fraction=0, augment=True
    )
    runs = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(errors(data, seed, folder))
    Path(__file__).with_name("runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    for way in runs[0]:
        values = [run[way] for run in runs]
        gaps = stats.ttest_rel(values, [run["measured again"] for run in runs])
        low, high = gaps.confidence_interval()
        print(
            f"{way}: {np.mean(values):.2f} ± {np.std(values, ddof=1):.2f} [{low:+.2f}, {high:+.2f}]"
        )


if __name__ == "__main__":
    main()
