"""A comparison writes nowhere but in its own folder."""

from pathlib import Path

import pytest

from tests.experiments import own_code


def made(name, **arguments):
    return {"class_path": f"lightning.pytorch.{name}", "init_args": arguments}


def users_files():
    paths = (path for path in Path().rglob("*") if path.parts[0] != "comparisons")
    return {path: path.is_file() and path.read_bytes() for path in paths}


SAVER = {"dirpath": "models", "filename": "best", "enable_version_counter": False}


@pytest.mark.parametrize(
    "change",
    [
        {"trainer.callbacks": [made("callbacks.ModelCheckpoint", **SAVER, save_last=True)]},
        {"trainer.profiler": made("profilers.SimpleProfiler", dirpath="models", filename="p")},
        {"trainer.logger": made("loggers.CSVLogger", save_dir="models")},
        {"model": own_code.Saving},
    ],
    ids=["checkpoint", "profiler", "logger", "module"],
)
def test_the_users_folders_stay_as_they_were(regress, change):
    Path("models").mkdir()
    for name in ("best.ckpt", "last.ckpt"):
        Path("models", name).write_bytes(b"a week of training")
    before = users_files()
    regress(change)
    assert users_files() == before
