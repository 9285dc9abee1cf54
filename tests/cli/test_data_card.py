"""A checkpoint is scored on data that is labelled and prepared as its training data was."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from lightning_sdr.data import ImageFolderDataModule
from lightning_sdr.models import LitMLP
from tests.cli.commands import PHOTOS, printed_rows, refusal, rows_of, run, write_photos
from tests.helpers import WEIGHTS_ONLY, quiet_trainer


def test_a_renamed_class_is_named_by_every_command(photo_run, capsys):
    for split in ("train", "test"):
        Path("photos", split, "cat").rename(Path("photos", split, "tabby"))
    saved = f"--config {photo_run}/config.yaml --ckpt_path {photo_run}/checkpoints/last.ckpt"
    for command in ("test", "validate", "predict", "fit"):
        error = refusal(f"{command} {saved}", capsys)
        assert "has 'tabby'" in error
        assert "lacks its 'cat'" in error


def test_a_class_that_is_gone_is_named_and_shifts_no_label(capsys):
    write_photos(classes=("ant", "cat", "dog"))
    folder = Path(rows_of(f"fit {PHOTOS}", capsys)["config"]).parent
    for split in ("train", "test"):
        shutil.rmtree(f"photos/{split}/ant")
    run(f"test {folder}")
    printed = capsys.readouterr()
    assert printed_rows(printed.out)["test/accuracy"] == "1"
    assert "'ant'" in printed.err


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_the_checkpoints_preprocessing_beats_the_datas_and_the_flags(photo_run, capsys):
    expected = rows_of(f"test {photo_run}", capsys)["test/loss"]
    for path in Path("photos/train").rglob("*.png"):
        Image.new("L", (8, 8), 255).save(path)
    other = {"image_size": 16, "in_channels": 1, "normalization": "unit"}
    run(f"test {photo_run} " + " ".join(f"--data.{key} {value}" for key, value in other.items()))
    printed = capsys.readouterr()
    assert printed_rows(printed.out)["test/loss"] == expected
    assert "image_size, 8, not 16" in printed.err

    checkpoint = photo_run / "checkpoints/last.ckpt"
    for model, ckpt_path in [
        (LitMLP(hidden_sizes=[16], num_classes=2, in_channels=3), checkpoint),
        (LitMLP.load_from_checkpoint(checkpoint, map_location="cpu"), None),
    ]:
        data = ImageFolderDataModule(root="photos", **other)
        (scores,) = quiet_trainer().test(model, data, ckpt_path, verbose=False, **WEIGHTS_ONLY)
        assert scores["test/loss"] == pytest.approx(float(expected), rel=1e-3)


def test_validation_data_in_the_test_sets_place_is_said_beside_the_score(capsys):
    write_photos(splits=("train", "valid"))
    Path("photos/test").mkdir()
    shutil.copy("photos/valid/cat/0.png", "photos/test")
    rows = rows_of(f"fit {PHOTOS}", capsys)
    assert "test scores are of photos/valid" in rows["note"]
    assert rows_of(f"test {rows['checkpoint']}", capsys)["note"] == rows["note"]

    shutil.rmtree("photos/valid")
    rows = rows_of(f"fit {PHOTOS}", capsys)
    assert "test/accuracy" not in rows
    assert "photos/test has no class folders" in refusal(f"test {rows['checkpoint']}", capsys)
