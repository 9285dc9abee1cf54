"""What the commands make of a checkpoint: damaged, diverged, rounded, or a run's start."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_sdr.data.card import DataCard
from lightning_sdr.models import LitMLP
from tests.cli.commands import (
    OWN,
    PHOTOS,
    QUIET,
    TINY,
    load,
    read_csv,
    refusal,
    rows_of,
    run,
    write_photos,
)
from tests.helpers import assert_same, needs

SORTER = (
    f"--model {OWN}.Sorter --config image-folder --data.root photos --data.image_size 8 {QUIET} "
    "--trainer.max_epochs 1"
)
WEIGHTS_ALONE = "--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.save_weights_only true"


def test_every_command_notices_one_flipped_bit(photo_run, capsys):
    path = photo_run / "checkpoints/last.ckpt"
    content = bytearray(path.read_bytes())
    content[content.index(load(path)["state_dict"]["network.fc1.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    load(path)  # torch itself sees nothing.
    before = sorted(Path().rglob("*"))
    for line in (
        *(f"{command} {photo_run}" for command in ("test", "validate", "predict", "export")),
        f"predict {photo_run} photos/test",
        f"fit --start_from {photo_run}",
        f"fit --config {photo_run}/config.yaml --ckpt_path {path}",
    ):
        assert f"{path} is damaged" in refusal(line, capsys)
    assert sorted(Path().rglob("*")) == before


@needs("torch", "2.6")
def test_a_checkpoint_saved_without_checksums_is_not_called_damaged(photo_run, capsys):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(load(photo_run / "checkpoints/last.ckpt"), "quick.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert rows_of("predict quick.ckpt photos/test", capsys)["images"] == "40"


def test_a_model_that_gives_nan_fails_every_command_and_labels_nothing(photo_run, capsys):
    path = photo_run / "checkpoints/last.ckpt"
    checkpoint = load(path)
    checkpoint["state_dict"]["network.classifier.bias"][1] = torch.nan
    torch.save(checkpoint, path)
    for line in ("test {}", "validate {}", "predict {}", "predict {} photos/test", "export {}"):
        assert "NaN; training has diverged" in refusal(line.format(photo_run), capsys)
    assert [path.name for path in Path("runs").iterdir()] == [photo_run.parent.name]
    assert "is NaN" in refusal(f"fit {TINY} --model.learning_rate 1e20", capsys)


def test_an_image_on_which_the_model_overflows_gets_no_class(photo_run, capsys, monkeypatch):
    forward, read = LitMLP.forward, DataCard.read

    def overflowing(model, images):
        return forward(model, images) / images.flatten(1).diff().any(1, keepdim=True)

    monkeypatch.setattr(LitMLP, "forward", overflowing)
    monkeypatch.setattr(DataCard, "read", lambda card, path: read(card, path) * ("/3." not in path))
    assert "2 of 40 images" in refusal(f"predict {photo_run} photos/test --output o.csv", capsys)
    assert {Path(row["path"]).name for row in read_csv("o.csv") if not row["class"]} == {"3.png"}


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize(
    ("model", "metric"), [(PHOTOS, "val/loss"), (SORTER, "loss")], ids=["ours", "own"]
)
def test_a_checkpoint_of_weights_alone_is_rounded_as_it_was_validated(model, metric, capsys):
    write_photos()
    rows = rows_of(
        f"fit {model} --config rounding --weight_noise.rule.bits 2 {WEIGHTS_ALONE}", capsys
    )
    (weights,) = Path(rows["checkpoint"]).parent.glob("epoch*")
    assert "optimizer_states" not in load(weights)
    shutil.copy(weights, "moved.ckpt")
    assert rows_of(f"validate {model} --ckpt_path moved.ckpt", capsys)[metric] == rows[metric]
    exact = rows_of(f"validate {weights} --weight_noise.evaluate_rounded false", capsys)
    assert exact[metric] != rows[metric]
    run(f"predict {rows['checkpoint']} photos/test --output whole.csv")
    run(f"predict moved.ckpt photos/test {model} --output alone.csv")
    assert read_csv("alone.csv") == read_csv("whole.csv")

    # An earlier release recorded nothing in such a checkpoint.
    torch.save({key: value for key, value in load(weights).items() if key != "callbacks"}, weights)
    assert "without the grid" in refusal(f"predict {weights} photos/test", capsys)


def exact_in(checkpoint):
    rounding = checkpoint["callbacks"].get("WeightNoiseCallback", {})
    return checkpoint["state_dict"] | rounding.get("exact", {})


def test_a_new_run_starts_from_a_runs_exact_weights_and_from_nothing_else(capsys):
    first = rows_of(f"fit {TINY} --config rounding", capsys)
    folder, weights = Path(first["config"]).parent, exact_in(load(first["checkpoint"]))
    still = "--model.learning_rate 1e-30 --trainer.max_epochs 1"
    for line, name in [
        (f"--start_from {folder} {still}", "quickstart-rounding/version_1"),
        (f"{TINY} --start_from {first['checkpoint']} {still}", "quickstart/version_0"),
        ("--config runs/quickstart/version_0/config.yaml", "quickstart/version_1"),
    ]:
        rows = rows_of(f"fit {line}", capsys)
        assert Path(rows["config"]).parent == Path("runs", name)
        saved = load(rows["checkpoint"])
        assert_same(exact_in(saved), weights)
        assert saved["global_step"] == load(first["checkpoint"])["global_step"] / 2
    wider = f"fit --start_from {folder} --model.hidden_sizes [9]"
    assert "network.fc1.weight has shape (16, 64) there and (9, 64) here" in refusal(wider, capsys)

    # Neither a resume nor a score needs the first run.
    shutil.rmtree(folder)
    resumed = rows_of(f"fit --config {rows['config']} --ckpt_path {rows['checkpoint']}", capsys)
    assert Path(resumed["config"]) == Path(rows["config"]).absolute()
    assert rows_of(f"test {rows['checkpoint']}", capsys)["test/loss"] == rows["test/loss"]


@needs("lightning", "2.6")
@pytest.mark.filterwarnings("ignore:.*noise")  # It is large on purpose.
def test_a_run_of_the_first_release_scores_and_goes_on_under_todays_defaults(capsys):
    shutil.copytree(Path(__file__).parent / "fixtures" / "run-with-card-v1", "old")
    assert rows_of("test old", capsys)["test/loss"] == "2.338"  # As that release printed.
    resume = "fit --config old/config.yaml --ckpt_path old/checkpoints/last.ckpt"
    assert Path(rows_of(resume, capsys)["config"]) == Path("old/config.yaml").absolute()
    rows = rows_of(f"{resume} --trainer.max_epochs 2", capsys)
    assert "max_ratio: 0.2" in Path(rows["config"]).read_text()
    assert load(rows["checkpoint"])["global_step"] == 4
