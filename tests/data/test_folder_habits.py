"""Image folders as people keep them: other names, stray folders, links and deep files."""

import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_sdr.data.decode import open_image
from tests.data.stand_ins import BOTH, opened, whole, write_image_folder


def sizes(data):
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    return [len(whole(loader)[1]) for loader in loaders]


@pytest.mark.parametrize(
    "names", ["train valid Test", "Train Val testing", "TRAINING validation TEST"]
)
def test_splits_are_found_under_their_usual_names(names, tmp_path, caplog):
    write_image_folder(tmp_path, dict(zip(names.split(), (12, 5, 4), strict=True)))
    assert sizes(opened(tmp_path)) == [12, 5, 4]
    assert not caplog.messages


def test_two_folders_for_one_split_are_refused_unless_one_has_the_plain_name(tmp_path, caplog):
    write_image_folder(tmp_path, {"train": 12, "valid": 5, "validation": 6, "test": 4})
    with pytest.raises(ValueError, match=r"valid and \S+validation could both be"):
        opened(tmp_path)
    (tmp_path / "validation").rename(tmp_path / "val")
    assert sizes(opened(tmp_path)) == [12, 6, 4]
    assert "valid is not used" in caplog.text


def test_other_folders_of_images_and_broken_links_beside_train_are_named(tmp_path, caplog):
    write_image_folder(tmp_path, {"train": 12, "test": 4, "holdout": 3})
    (tmp_path / "annotations").mkdir()
    (tmp_path / "extra").symlink_to("unmounted")
    opened(tmp_path)
    assert [text.split()[0] for text in caplog.messages] == [
        str(tmp_path / name) for name in ("extra", "holdout")
    ]


@BOTH
@pytest.mark.parametrize("link", ["val", "train/zebra", "test/zebra", "train/cat/1.png"])
def test_a_broken_link_in_a_split_is_refused(data_class, link, tmp_path):
    write_image_folder(tmp_path)
    (tmp_path / link).symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match=f"{link} is a broken link to unmounted"):
        opened(tmp_path, data_class)


def test_a_link_in_a_circle_is_refused(tmp_path):
    write_image_folder(tmp_path)
    (tmp_path / "train/cat/again").symlink_to(tmp_path / "train/cat")
    with pytest.raises(ValueError, match="again is a link to a folder that holds it"):
        opened(tmp_path)


@BOTH
@pytest.mark.parametrize("place", ["test", "test/images"])
def test_unlabelled_test_images_give_way_to_val_with_a_word(data_class, place, tmp_path, caplog):
    write_image_folder(tmp_path, {"train": 30, "val": 5})
    (tmp_path / place).mkdir(parents=True)
    shutil.copy(tmp_path / "val/cat/000.png", tmp_path / place)
    assert sizes(opened(tmp_path, data_class))[2] == 5
    (message,) = caplog.messages
    assert f"test has no class folders, so test scores are of {tmp_path / 'val'}" in message


@BOTH
@pytest.mark.parametrize(("bits", "suffix"), [(10, "png"), (12, "tif"), (16, "png")])
def test_deep_images_share_one_white_and_keep_their_contrast(data_class, bits, suffix, tmp_path):
    for split in ("train", "test"):
        for name, level in [("bright", 240), ("dark", 20)]:
            (tmp_path / split / name).mkdir(parents=True)
            image = Image.fromarray(np.full((8, 8), level << (bits - 8), np.uint16))
            image.save(tmp_path / split / name / f"0.{suffix}")
    images, _ = whole(opened(tmp_path, data_class).test_dataloader())
    torch.testing.assert_close(images.mean((1, 2, 3)) * 255, torch.tensor([240.0, 20.0]))


def test_values_above_a_given_depth_are_named(tmp_path, caplog):
    Image.fromarray(np.array([[512, 4095]], np.uint16)).save(tmp_path / "hot.png")
    assert np.asarray(open_image(str(tmp_path / "hot.png"), 1, 10)).tolist() == [[128, 255]]
    assert "hot.png uses 12 bits" in caplog.text


def colour_png(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">2I5B", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def colour_tiff(values, deflate=False):
    pixels = values.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if deflate else pixels
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: height, 279: len(pixels)}
    entries = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels


@pytest.mark.parametrize("encode", [colour_png, colour_tiff, lambda v: colour_tiff(v, True)])
def test_twelve_bit_colour_keeps_its_contrast(encode, tmp_path):
    values = np.random.default_rng(0).integers(0, 4096, (4, 5, 3))
    (tmp_path / "deep").write_bytes(encode(values))
    assert np.array_equal(open_image(str(tmp_path / "deep"), 3), values // 16)
