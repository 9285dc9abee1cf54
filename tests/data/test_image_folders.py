import shutil
import unicodedata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, models, transforms

from lightning_sdr.data import ImageNetDataModule, image_folder
from tests.data.stand_ins import BOTH, opened, whole, write_image_folder
from tests.helpers import on_accelerators, quiet_trainer


def test_a_clean_folder_reads_as_torchvision_reads_it(tmp_path):
    write_image_folder(tmp_path)
    theirs = datasets.ImageFolder(tmp_path / "test", transforms.ToTensor())
    data = opened(tmp_path)
    assert (data.classes, data.num_classes) == (theirs.classes, 3)
    expected = whole(torch.utils.data.DataLoader(theirs))
    torch.testing.assert_close(whole(data.test_dataloader()), expected)


@BOTH
def test_a_folder_as_people_have_it_equals_a_clean_one(data_class, tmp_path):
    clean, messy = tmp_path / "clean", tmp_path / "mes données"
    write_image_folder(clean, classes=("a", "b", "c"))
    write_image_folder(messy, classes=("a cat", "bé", "c [1]"))
    (messy / "test/bé").rename(messy / "test" / unicodedata.normalize("NFD", "bé"))
    for path in list(messy.glob("*/a cat/*.png")):
        path.rename(path.with_name(f"{path.stem} été.v2.PNG"))
    (messy / "train/bé").rename(messy / "nested")
    (messy / "train/bé").mkdir()
    (messy / "train/bé/day 1").symlink_to(messy / "nested")
    for folder in (messy, messy / "train", messy / "test", messy / "train/a cat"):
        for name in (
            ".DS_Store",
            "._000.png",
            "Thumbs.db",
            "__MACOSX/x.png",
            ".ipynb_checkpoints/x.png",
        ):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(b"litter")
    results = [
        [whole(data.train_dataloader()), whole(data.test_dataloader())]
        for data in (opened(clean, data_class), opened(messy, data_class))
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@BOTH
def test_every_kind_of_image_gives_the_colour_that_a_viewer_shows(data_class, tmp_path):
    write_image_folder(tmp_path, {"train": 6})
    palette = Image.new("P", (8, 8), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    cases = {
        "grey.png": (Image.new("L", (5, 9), 77), {}, [77] * 3),
        "one bit.bmp": (Image.new("1", (8, 8), 1), {}, [255] * 3),
        "palette.gif": (palette, {}, [10, 20, 30]),
        "palette clear.png": (palette, {"transparency": 1}, [255] * 3),
        "opaque.png": (Image.new("RGBA", (40, 20), (1, 2, 3, 255)), {}, [1, 2, 3]),
        "clear.png": (Image.new("RGBA", (8, 8), (1, 2, 3, 0)), {}, [255] * 3),
        "grey alpha.png": (Image.new("LA", (8, 8), (50, 255)), {}, [50] * 3),
        "sixteen.png": (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), {}, [100] * 3),
        "print.TIFF": (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), {}, [0, 255, 255]),
        "photo.JPEG": (Image.new("RGB", (30, 30), (128, 128, 128)), {}, [128] * 3),
    }
    (tmp_path / "test/cat").mkdir(parents=True)
    for name, (image, options, _) in cases.items():
        image.save(tmp_path / "test/cat" / name, **options)
    images, _ = whole(opened(tmp_path, data_class).test_dataloader())
    colours = torch.tensor([cases[name][2] for name in sorted(cases)]) / 255
    torch.testing.assert_close(images, colours[:, :, None, None].expand(-1, 3, 8, 8))


def test_photos_are_turned_upright_and_cropped_to_their_centre(tmp_path):
    write_image_folder(tmp_path, {"train": 6, "test": 1})
    pixels = np.random.default_rng(0).integers(0, 256, (8, 12), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "test/cat/000.png", exif=exif)
    images, _ = whole(opened(tmp_path, in_channels=1).test_dataloader())
    torch.testing.assert_close(images, torch.from_numpy(pixels)[None, None, :, 2:10] / 255)


@BOTH
def test_a_class_missing_from_test_shifts_no_label(data_class, tmp_path):
    write_image_folder(tmp_path)
    shutil.rmtree(tmp_path / "test/cat")
    assert whole(opened(tmp_path, data_class).test_dataloader())[1].tolist() == [1] * 3 + [2] * 3


@pytest.mark.parametrize(
    ("counts", "sizes"),
    [({"test": 4}, [27, 3, 4]), ({"val": 5}, [27, 3, 5]), ({"val": 5, "test": 4}, [30, 5, 4])],
)
def test_which_folder_is_which_split(counts, sizes, tmp_path):
    write_image_folder(tmp_path, {"train": 30} | counts)
    data = opened(tmp_path)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert [len(whole(loader)[1]) for loader in loaders] == sizes


@BOTH
@pytest.mark.parametrize("kept_bytes", [0, 20, 100])
def test_a_corrupt_image_is_named(data_class, kept_bytes, tmp_path):
    write_image_folder(tmp_path)
    path = tmp_path / "test/dog/004.png"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match=r"^Cannot read the image \S+dog.004\.png"):
        whole(opened(tmp_path, data_class).test_dataloader())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda root: shutil.rmtree(root / "test"), "must hold train/<class>/ and .* holds train"),
        (lambda root: (root / "train").rename(root / "learn"), "but holds learn, test"),
        (
            lambda root: (root / "test/cat").rename(root / "test/cats"),
            "cats is a class that train/",
        ),
        (lambda root: (root / "train/fox").mkdir(), "fox holds no images"),
        (lambda root: (root / "test/x.jpg").touch(), r"x\.jpg has no class"),
        (lambda root: [shutil.rmtree(root / "train" / c) for c in ("cat", "dog")], "two or more"),
        (lambda root: [shutil.rmtree(c) for c in root.glob("test/*/")], "test holds no images"),
    ],
)
def test_a_wrong_layout_is_explained(damage, message, tmp_path):
    write_image_folder(tmp_path / "root")
    damage(tmp_path / "root")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        opened(tmp_path / "root")


def test_files_are_decoded_once_until_they_change(tmp_path, monkeypatch):
    write_image_folder(tmp_path, {"train": 6, "test": 3})
    reads, open_image = [], image_folder.open_image
    monkeypatch.setattr(image_folder, "open_image", lambda *a: reads.append(a) or open_image(*a))
    before = whole(opened(tmp_path).train_dataloader())
    whole(
        opened(tmp_path, label_noise=1, augment=True, normalization="standard").train_dataloader()
    )
    torch.testing.assert_close(whole(opened(tmp_path).train_dataloader()), before)
    assert len(reads) == 9
    Image.new("RGB", (8, 8)).save(tmp_path / "test/cat/000.png")
    assert not whole(opened(tmp_path).test_dataloader())[0][0].any()
    (tmp_path / "test/cat/000.png").rename(tmp_path / "test/eel/000.png")
    assert whole(opened(tmp_path).test_dataloader())[1].tolist() == [1, 2, 2]
    assert whole(opened(tmp_path, image_size=4).test_dataloader())[0].shape == (3, 3, 4, 4)


def test_streamed_test_images_get_torchvisions_imagenet_transform(tmp_path):
    write_image_folder(tmp_path, {"train": 6, "val": 3}, size=300)
    theirs = datasets.ImageFolder(tmp_path / "val", models.DenseNet121_Weights.DEFAULT.transforms())
    data = opened(tmp_path, ImageNetDataModule, image_size=None, normalization="imagenet")
    expected = whole(torch.utils.data.DataLoader(theirs))
    torch.testing.assert_close(whole(data.test_dataloader()), expected)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_streamed_augmentation_is_fresh_each_epoch_and_the_same_in_a_worker(tmp_path):
    write_image_folder(tmp_path, {"train": 6, "val": 3}, size=40)
    here, in_worker = (
        opened(tmp_path, ImageNetDataModule, num_workers=workers, batch_size=2).train_dataloader()
        for workers in (0, 1)
    )
    state = torch.get_rng_state()
    first, second = whole(here), whole(here)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(torch.cat([first[0], second[0]]).unique(dim=0)) == 10
    torch.testing.assert_close(whole(in_worker), first, rtol=0, atol=0)


def test_unpinned_batches_are_copied_before_their_memory_is_freed(tmp_path, monkeypatch):
    write_image_folder(tmp_path)
    data, copies, to = opened(tmp_path, ImageNetDataModule), [], torch.Tensor.to
    data.trainer = SimpleNamespace(
        strategy=SimpleNamespace(root_device=torch.device("meta")), distributed_sampler_kwargs=None
    )

    def watched(tensor, *arguments, **options):
        copies.append(options.get("non_blocking", False))
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    assert next(iter(data.test_dataloader()))[0].is_meta
    assert set(copies) == {False}


@on_accelerators
def test_streamed_batches_on_a_gpu_equal_the_cpus(device, tmp_path):
    write_image_folder(tmp_path)
    data = opened(tmp_path, ImageNetDataModule, batch_size=2)
    expected = whole(data.test_dataloader())
    data.trainer = quiet_trainer(accelerator=device)
    torch.testing.assert_close(whole(data.test_dataloader()), expected, check_device=False)
