from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from lightning_sdr.data import DigitsDataModule, ImageNetDataModule
from lightning_sdr.models import LitMLP
from tests.data.stand_ins import write_image_folder
from tests.helpers import needs, quiet_trainer


class SaveEverywhere(Callback):
    def _save(self, trainer, place):
        trainer.save_checkpoint(f"saved/{trainer.global_step}-{place}.ckpt")

    def on_train_batch_end(self, trainer, *_):
        if not trainer.fit_loop._should_accumulate():
            self._save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        self._save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self._save(trainer, "epoch")


def digits(val_fraction=0.002):
    return DigitsDataModule(train_size=11, batch_size=4, val_fraction=val_fraction, augment=True)


def train(data, options, seed, *callbacks, ckpt_path=None):
    # Only the first run has seed 0, as an unseeded run's restart has another.
    torch.manual_seed(seed)
    model = LitMLP(hidden_sizes=[8], dropout=0.5, in_channels=data.in_channels)
    quiet_trainer(*callbacks, **options).fit(model, datamodule=data, ckpt_path=ckpt_path)
    return model.state_dict()


def assert_resumes_from_everywhere(make_data, options):
    unbroken = train(make_data(), options, 0, SaveEverywhere())
    paths = sorted(Path("saved").iterdir())
    assert len(paths) > 5
    for path in paths:
        resumed = train(make_data(), options, 1, ckpt_path=path)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0, msg=path.name)


@pytest.mark.parametrize("val_fraction", [0, 0.002])
@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_epochs": -1, "max_steps": 8},
        {"max_epochs": 3, "accumulate_grad_batches": 2},
        {"max_epochs": 3, "limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1},
        {"max_epochs": 2, "val_check_interval": 2},
    ],
    ids=str,
)
def test_resume_is_exact_from_every_save(options, val_fraction):
    assert_resumes_from_everywhere(lambda: digits(val_fraction), options)


def test_streamed_images_resume_exactly(tmp_path):
    write_image_folder(tmp_path, {"train": 9, "val": 3}, size=12)
    options = {"root": str(tmp_path), "batch_size": 3, "image_size": 8, "num_workers": 0}
    assert_resumes_from_everywhere(lambda: ImageNetDataModule(**options), {})


def test_resume_after_an_exception_repeats_the_broken_batch():
    class Crash(Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 4:
                raise ZeroDivisionError

        def on_exception(self, trainer, *_):
            trainer.save_checkpoint("crash.ckpt")

    with pytest.raises(ZeroDivisionError):
        train(digits(), {}, 0, Crash())
    resumed = train(digits(), {}, 1, ckpt_path="crash.ckpt")
    torch.testing.assert_close(resumed, train(digits(), {}, 0), rtol=0, atol=0)


@needs("lightning", "2.6")
def test_a_callback_may_read_the_whole_loader_without_disturbing_a_resume():
    sizes = []

    class Reader(Callback):
        def read(self, trainer, *_):
            sizes.append(sum(len(labels) for _, labels in trainer.train_dataloader))

        on_train_start = on_train_epoch_start = on_train_batch_end = on_train_end = read

    unbroken = train(digits(), {}, 0, SaveEverywhere())
    resumed = train(digits(), {}, 1, Reader(), ckpt_path="saved/2-batch.ckpt")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert set(sizes) == {11}
