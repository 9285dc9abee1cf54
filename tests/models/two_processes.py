"""One of the two processes that `test_ddp.py` starts. It saves what it saw for the test."""

import os

import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_sdr.data import DigitsDataModule, ImageNetDataModule
from lightning_sdr.models import LitSmallConvNet
from tests.helpers import quiet_trainer

RANK = int(os.environ.get("LOCAL_RANK", 0))


def make_data(name):
    if name == "digits":
        # One validation image, so the second process has none.
        return DigitsDataModule(train_size=21, batch_size=4, val_fraction=0.0005, augment=True)
    options = {"batch_size": 4, "image_size": 8, "num_workers": 0, "val_fraction": 0}
    return ImageNetDataModule(root="images", **options)


def make_model(data):
    return LitSmallConvNet(width=4, dropout=0.3, in_channels=data.in_channels, image_size=8)


def run(name, seed, *callbacks, ckpt_path=None):
    torch.manual_seed(seed + RANK)  # As in an unseeded run.
    data, batches = make_data(name), []
    model = make_model(data)
    note = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: batches.append(batch))
    trainer = quiet_trainer(note, *callbacks, devices=2, strategy="ddp")
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    # The first process's share of the test images fills one batch more than the second's.
    data.batch_size = 179 if name == "digits" else 1
    (metrics,) = trainer.test(model, datamodule=data, verbose=False)
    return {
        "state": model.state_dict(),
        "labels": torch.cat([labels for _, labels in batches[:3]]),
        "metrics": metrics,
        "predictions": torch.cat(trainer.predict(model, datamodule=data)),
    }


if __name__ == "__main__":
    results = {}
    for name in ("digits", "streamed"):
        saver = ModelCheckpoint(name, "{step}", every_n_train_steps=4, save_top_k=-1)
        results[name] = run(name, 0, saver), run(name, 10, ckpt_path=f"{name}/step=4.ckpt")
    torch.save(results, f"rank{RANK}.pt")
    torch.distributed.destroy_process_group()
