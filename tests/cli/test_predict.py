import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_sdr.cli import predict
from lightning_sdr.data.card import DataCard
from tests.cli.commands import (
    OWN,
    OWN_MODEL,
    PHOTOS,
    QUIET,
    load,
    read_csv,
    refusal,
    rows_of,
    run,
    write_photos,
)
from tests.helpers import needs

FIRST_RELEASE = Path(__file__).parent / "fixtures" / "run-v1"


def labelled(line, capsys):
    return read_csv(rows_of(f"predict {line}", capsys)["predictions"])


def assert_all_right(rows, count=40):
    assert len(rows) == count
    assert [row["class"] for row in rows] == [Path(row["path"]).parent.name for row in rows]


@pytest.mark.parametrize(
    "data",
    [
        "--data.normalization mean_image --data.in_channels 1 --model.learning_rate 1e-4",
        "--data:keep lightning_sdr.data.ImageNetDataModule --data.num_workers 0 "
        "--data.normalization imagenet --data.image_size 6",
    ],
    ids=["in memory", "streamed"],
)
def test_new_images_get_the_probabilities_that_the_test_loader_gives(data, capsys):
    write_photos()
    folder = Path(rows_of(f"fit {PHOTOS} {data}", capsys)["config"]).parent
    expected = load(rows_of(f"predict {folder}", capsys)["predictions"]).max(dim=1)
    rows = labelled(f"{folder} photos/test", capsys)
    assert [row["class"] for row in rows] == [("cat", "dog")[label] for label in expected.indices]
    probabilities = [float(row["probability"]) for row in rows]
    assert probabilities == pytest.approx(expected.values.tolist(), abs=2e-6)


def test_a_checkpoint_alone_is_enough(photo_run, capsys):
    expected = labelled(f"{photo_run} photos/test", capsys)
    assert_all_right(expected)
    shutil.rmtree("photos/train")
    assert labelled(f"{photo_run} photos/test", capsys) == expected
    shutil.move(photo_run / "checkpoints/last.ckpt", "pets.ckpt")
    shutil.rmtree("runs")
    assert labelled("pets.ckpt photos/test", capsys) == expected
    assert labelled("--ckpt_path pets.ckpt photos/test/cat photos/test/dog", capsys) == expected
    assert labelled(f"pets.ckpt {expected[25]['path']}", capsys) == [expected[25]]


@needs("lightning", "2.6")
def test_a_run_of_the_first_release_still_predicts_tests_and_resumes(capsys):
    write_photos()
    shutil.copytree(FIRST_RELEASE, "old")
    assert_all_right(labelled("old photos/test", capsys))
    saved = "--config old/config.yaml --ckpt_path old/checkpoints/last.ckpt"
    assert rows_of(f"test {saved}", capsys)["test/loss"] == "0.1796"  # As that release printed.
    assert Path(rows_of(f"fit {saved}", capsys)["config"]) == Path("old/config.yaml").absolute()
    shutil.copy(FIRST_RELEASE / "checkpoints/last.ckpt", "alone.ckpt")
    assert "does not record its classes" in refusal("predict alone.ckpt photos/test", capsys)


def test_names_that_a_spreadsheet_would_run_stay_text(capsys):
    write_photos(classes=("=1+1", 'é, "b"'))
    folder = Path(rows_of(f"fit {PHOTOS}", capsys)["config"]).parent
    shutil.copy("photos/test/=1+1/0.png", "=cmd.png")
    shutil.copy('photos/test/é, "b"/0.png', "-1\n.png")
    run(f"predict {folder} --output out.csv -- =cmd.png '-1\n.png'")
    rows = [(row["path"], row["class"]) for row in read_csv("out.csv")]
    assert rows == [("./=cmd.png", "'=1+1"), ("./-1\n.png", 'é, "b"')]


def test_an_unreadable_image_costs_only_its_own_row(photo_run, capsys):
    Path("photos/test/cat/3.png").write_bytes(b"not an image")
    assert "1 of 40 images" in refusal(f"predict {photo_run} photos/test --output out.csv", capsys)
    rows = read_csv("out.csv")
    assert [row["path"] for row in rows if not row["class"]] == ["photos/test/cat/3.png"]
    assert_all_right([row for row in rows if row["class"]], 39)


def test_images_are_read_a_batch_at_a_time_under_a_progress_bar(photo_run, monkeypatch, capsys):
    events, read, as_text = [], DataCard.read, predict._as_text
    monkeypatch.setattr(predict, "_MOST_IN_A_BATCH", 16)
    monkeypatch.setattr(DataCard, "read", lambda *args: events.append(2) or read(*args))
    monkeypatch.setattr(predict, "_as_text", lambda *args: events.append(-1) or as_text(*args))
    run(f"predict {photo_run} photos/test")
    assert np.cumsum(events).max() == 2 * 16  # A row has two cells of text.
    assert "100%" in capsys.readouterr().err


def test_a_dark_sixteen_bit_image_is_read_at_the_training_sets_depth(capsys):
    for split in ("train", "test"):
        for name, level in [("bright", 3600), ("dark", 900)]:
            Path("photos", split, name).mkdir(parents=True)
            for number in range(20):
                pixels = np.full((8, 8), level + number, np.uint16)
                Image.fromarray(pixels).save(f"photos/{split}/{name}/{number}.png")
    folder = Path(rows_of(f"fit {PHOTOS}", capsys)["config"]).parent
    assert_all_right(labelled(f"{folder} photos/test/dark", capsys), 20)


def test_a_users_model_predicts_if_its_forward_gives_logits(capsys):
    write_photos()
    line = (
        f"fit --model {OWN}.Sorter --config image-folder --data.root photos --data.image_size 8 "
        f"{QUIET} --trainer.max_epochs 3"
    )
    rows = rows_of(line, capsys)
    assert_all_right(labelled(f"{rows['checkpoint']} photos/test", capsys))
    shutil.copy(rows["checkpoint"], "own.ckpt")
    assert "add --model" in refusal("predict own.ckpt photos/test", capsys)
    wide = rows_of(f"{line} --model.outputs 5", capsys)["checkpoint"]
    assert "shape (2, 2), but gives (2, 5)" in refusal(f"predict {wide} photos/test", capsys)
    other = rows_of(f"fit {OWN_MODEL}", capsys)["checkpoint"]
    assert "how to read an image" in refusal(f"predict {other} photos/test", capsys)


def test_bad_requests_are_refused_and_write_nothing(photo_run, capsys):
    Path("empty").mkdir()
    Path("mine.csv").write_text("a day's work")
    newer = load(photo_run / "checkpoints/last.ckpt")
    newer["ImageFolderDataModule"]["data_card"]["version"] = 3
    torch.save(newer, "newer.ckpt")
    before = sorted(Path().rglob("*"))
    for line, message in [
        (f"{photo_run} nowhere", "nowhere is neither an image file nor a folder"),
        (f"{photo_run} empty", "empty holds no images"),
        (f"{photo_run} photos --output mine.csv", "mine.csv exists already"),
        (f"{photo_run} photos --output", "--output"),
        (f"{photo_run} --output new.csv", "needs images"),
        (f"{photo_run} photos --outptu new.csv", "outptu is not an option"),
        (f"{photo_run.parent} photos", f"such as {photo_run}"),
        (f"photos {photo_run}", "photos holds no checkpoints/last.ckpt"),
        ("gone photos", "gone does not exist"),
        ("photos/test/cat/0.png photos", "is not a Lightning checkpoint"),
        ("newer.ckpt photos", "data card has format version 3"),
    ]:
        assert message in refusal(f"predict {line}", capsys)
    assert sorted(Path().rglob("*")) == before
    assert Path("mine.csv").read_text() == "a day's work"


def test_an_output_that_appears_meanwhile_is_kept(photo_run, monkeypatch, capsys):
    read = DataCard.read
    monkeypatch.setattr(
        DataCard, "read", lambda *args: Path("o.csv").write_text("1st") and read(*args)
    )
    assert "o.csv exists" in refusal(f"predict {photo_run} photos/test --output o.csv", capsys)
    assert Path("o.csv").read_text() == "1st"
    assert not list(Path().glob(".*"))
