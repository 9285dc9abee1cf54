import gzip
import itertools

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.datasets import load_digits
from torchvision import datasets
from torchvision.transforms.v2 import functional as transforms

from lightning_sdr import data as data_modules
from lightning_sdr.data import CIFAR10DataModule, DigitsDataModule, MNISTDataModule
from lightning_sdr.data.augment import crop_and_flip, draw_augmentations
from lightning_sdr.data.normalization import fit_normalizer
from lightning_sdr.models import LitMLP
from tests.data.stand_ins import whole, work_offline, write_torchvision_sets
from tests.helpers import Operations, needs, on_accelerators, quiet_trainer


def digits(seed=0, **options):
    torch.manual_seed(seed)
    data = DigitsDataModule(**{"normalization": "unit"} | options)
    data.setup("fit")
    return data


def labels_by_image(loader):
    return {
        image.numpy().tobytes(): int(label) for image, label in zip(*whole(loader), strict=True)
    }


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "SVHN"])
def test_standard_sets_read_the_files_in_root(name, tmp_path, monkeypatch):
    work_offline(monkeypatch)
    pixels, labels = map(torch.from_numpy, write_torchvision_sets(tmp_path)[name]["test"])
    data = getattr(data_modules, f"{name}DataModule")(root=str(tmp_path), normalization="unit")
    data.prepare_data()
    data.setup("fit")
    torch.testing.assert_close(whole(data.test_dataloader()), (pixels / 255, labels))
    assert pixels.shape[1:] == (data.in_channels, data.image_size, data.image_size)
    assert [len(whole(part)[1]) for part in (data.train_dataloader(), data.val_dataloader())] == [
        27,
        3,
    ]


@pytest.mark.parametrize(
    ("name", "file", "folder"),
    [
        ("CIFAR10", "cifar-10-python.tar.gz", "empty"),
        ("CIFAR100", "cifar-100-python.tar.gz", "empty"),
        ("MNIST", "t10k-labels-idx1-ubyte.gz", "empty/MNIST/raw"),
        ("FashionMNIST", "train-images-idx3-ubyte.gz", "empty/FashionMNIST/raw"),
        ("SVHN", "test_32x32.mat", "empty"),
    ],
)
@needs("torchvision", "0.22")  # Older ones drop the cause.
def test_a_failed_download_says_which_files_go_where(name, file, folder, tmp_path, monkeypatch):
    work_offline(monkeypatch)
    with pytest.raises(FileNotFoundError, match="no network in tests") as caught:
        getattr(data_modules, f"{name}DataModule")(root="empty").prepare_data()
    assert file in str(caught.value)
    assert str(caught.value).endswith(f"into {tmp_path / folder}.")
    assert "\n" not in str(caught.value)


def test_archives_compressed_anew_are_read_and_left_as_they_are(tmp_path, monkeypatch):
    work_offline(monkeypatch)
    monkeypatch.setattr(datasets.utils, "check_md5", lambda *args, **kwargs: False)
    pixels, _ = write_torchvision_sets(tmp_path)["MNIST"]["test"]
    folder = tmp_path / "MNIST/raw"
    for path in list(folder.iterdir()):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    data = MNISTDataModule(root=str(tmp_path), normalization="unit")
    data.setup("test")
    torch.testing.assert_close(whole(data.test_dataloader())[0], torch.from_numpy(pixels) / 255)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    path, content = before.popitem()
    path.write_bytes(content[:-10])
    with pytest.raises(FileNotFoundError, match="Could not download or read MNIST"):
        MNISTDataModule(root=str(tmp_path)).prepare_data()


def test_digits_splits_share_out_scikit_learns_set():
    data = digits()
    parts = [data.train_dataloader(), data.val_dataloader(), data.test_dataloader()]
    images, labels = whole(itertools.chain(*parts))
    rows = torch.cat([(16 * images.flatten(1)).round(), labels[:, None]], dim=1)
    original = [[*row, label] for row, label in zip(*load_digits(return_X_y=True), strict=True)]
    assert sorted(rows.tolist()) == sorted(original)
    assert [len(whole(part)[1]) for part in parts] == [1294, 144, 359]


def test_split_seed_and_not_the_runs_seed_fixes_splits_and_wrong_labels():
    options = {"train_size": 200, "label_noise": 0.3}
    first, same, other = digits(0, **options), digits(1, **options), digits(split_seed=1, **options)
    for split, depends in (("train", True), ("val", True), ("test", False)):
        views = [labels_by_image(getattr(d, f"{split}_dataloader")()) for d in (first, same, other)]
        assert views[0] == views[1]
        assert (views[0] != views[2]) == depends


def test_wrong_labels_go_into_the_training_subset_only():
    clean, noisy = digits(), digits(train_size=200, label_noise=0.3)
    truth, given = (labels_by_image(data.train_dataloader()) for data in (clean, noisy))
    assert len(given) == 200
    assert sum(truth[image] != label for image, label in given.items()) == 60
    assert labels_by_image(clean.val_dataloader()) == labels_by_image(noisy.val_dataloader())
    assert labels_by_image(clean.test_dataloader()) == labels_by_image(noisy.test_dataloader())


def test_batches_follow_the_runs_seed_whatever_else_draws_numbers():
    first, same, other = (digits(seed, augment=True).train_dataloader() for seed in (0, 0, 1))
    epochs = [whole(first), whole(first)]
    torch.rand(5)
    torch.testing.assert_close([whole(same), whole(same)], epochs, rtol=0, atol=0)
    assert not torch.equal(epochs[0][1], epochs[1][1])
    assert not torch.equal(epochs[0][1], whole(other)[1])


@pytest.mark.filterwarnings("ignore:You requested to overfit")
@pytest.mark.parametrize(
    ("limit", "distinct"), [("limit_train_batches", 2), ("overfit_batches", 1)]
)
def test_each_epoch_of_a_fit_is_reshuffled_unless_overfitting(limit, distinct):
    seen = []
    note = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: seen.append(batch[0]))
    quiet_trainer(note, **{limit: 1}).fit(LitMLP(hidden_sizes=[]), datamodule=digits())
    assert len(torch.stack(seen).unique(dim=0)) == distinct


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 5, 7)])
def test_crops_and_flips_equal_torchvisions(shape):
    draws = torch.cartesian_prod(torch.arange(9), torch.arange(9), torch.arange(2))
    images = torch.randint(256, (len(draws), *shape), dtype=torch.uint8)
    expected = [
        transforms.crop(
            transforms.pad(transforms.hflip(x) if flip else x, 4), top, left, *shape[1:]
        )
        for x, (top, left, flip) in zip(images, draws.tolist(), strict=True)
    ]
    assert torch.equal(crop_and_flip(images, draws, 4), torch.stack(expected))


def test_every_crop_and_flip_is_about_as_likely():
    rows, counts = draw_augmentations(162_000, 4, True, seed=0).unique(dim=0, return_counts=True)
    assert torch.equal(rows, torch.cartesian_prod(*map(torch.arange, (9, 9, 2))))
    assert (counts - 1000).abs().max() < 150


@pytest.mark.parametrize(("augment", "forms"), [(False, 1), ("crop", 9), (True, 18)])
def test_only_training_images_are_augmented(augment, forms):
    data = digits(train_size=1, augment=augment)
    loader = data.train_dataloader()
    assert len(torch.cat([whole(loader)[0] for _ in range(200)]).unique(dim=0)) == forms
    assert labels_by_image(data.val_dataloader()) == labels_by_image(digits().val_dataloader())


def test_normalizations_equal_their_formulas():
    images = torch.randint(256, (600, 3, 4, 4), dtype=torch.uint8) // torch.tensor(
        [1, 2, 5]
    ).byte().view(3, 1, 1)
    pixels = images.float()
    std, mean = torch.std_mean(pixels, (0, 2, 3), correction=0, keepdim=True)
    imagenet = transforms.normalize(pixels / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    for kind, expected in [
        ("standard", (pixels - mean) / std),
        ("mean_image", pixels - pixels.mean(0)),
        ("unit", pixels / 255),
        ("imagenet", imagenet),
    ]:
        torch.testing.assert_close(fit_normalizer(kind, images)(images), expected)
    assert not fit_normalizer("standard", images * 0 + 7)(images * 0 + 7).any()


def test_statistics_come_from_the_training_split():
    images, _ = whole(digits(train_size=5, normalization="mean_image").train_dataloader())
    assert images.mean(0).abs().max() < 1e-4


def test_image_size_resizes():
    images, _ = whole(digits(image_size=12, val_fraction=0).test_dataloader())
    expected = transforms.resize(whole(digits().test_dataloader())[0], [12, 12])
    torch.testing.assert_close(images, expected, rtol=0, atol=1.01 / 255)


def test_a_validation_share_of_zero_trains_on_everything_and_tests():
    data, model = DigitsDataModule(val_fraction=0, batch_size=719), LitMLP(hidden_sizes=[])
    trainer = quiet_trainer(num_sanity_val_steps=2)
    trainer.fit(model, datamodule=data)
    assert trainer.global_step == 4
    assert "val/loss" not in trainer.callback_metrics
    assert "test/loss" in trainer.test(model, datamodule=data, verbose=False)[0]
    with pytest.raises(ValueError, match="val_fraction is 0"):
        trainer.validate(model, datamodule=data)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"val_fraction": 1},
        {"val_fraction": -0.1},
        {"augment": "flip"},
        {"normalization": "zca"},
        {"normalization": "imagenet"},
        {"train_size": 0.5},
        {"train_size": 5000},
        {"image_size": 0},
        {"label_noise": 30},
    ],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        digits(**options)


def test_augmentation_makes_no_view_larger_than_the_padded_batch():
    images = torch.empty(100, 3, 32, 32, dtype=torch.uint8, device="meta")
    draws = draw_augmentations(100, 4, True, seed=0).to("meta")
    with Operations() as operations:
        crop_and_flip(images, draws, 4)
    assert max(result.numel() for result in operations.results) <= 100 * 3 * 40 * 40
    assert not operations.waits


@on_accelerators
def test_batches_are_made_on_the_gpu_and_equal_the_cpus(device, tmp_path, monkeypatch):
    work_offline(monkeypatch)
    write_torchvision_sets(tmp_path)
    epochs = []
    for accelerator in ("cpu", device):
        data = CIFAR10DataModule(root=str(tmp_path), augment=True)
        data.trainer = quiet_trainer(accelerator=accelerator)
        data.setup("fit")
        epochs.append(whole(data.train_dataloader()))
    assert epochs[1][0].device.type == device
    torch.testing.assert_close(*epochs, check_device=False)
