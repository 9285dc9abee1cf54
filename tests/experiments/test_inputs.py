"""A stored score is reported only while the files behind it are unchanged."""

import functools
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback
from torch.utils.data import DataLoader, Dataset

from lightning_sdr.experiments import compare
from lightning_sdr.experiments.run.inputs import changed, stamp
from tests.data.stand_ins import write_image_folder
from tests.experiments.conftest import learned
from tests.experiments.own_code import Points, Sums


def loaders(factor):
    points = Points(0, 16)
    points.targets *= float(factor)
    return [DataLoader(points, batch_size=16)] * 2


def write(name, factor):
    """Replace the file as `cp -p` would, with one of the same size and time."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".db"):
        with closing(sqlite3.connect(name)) as connection:
            connection.execute(f"PRAGMA user_version = {factor}")
    else:
        Path(name).write_text(str(factor))
    os.utime(name, (1e9, 1e9))


def read_natively(name):
    with closing(sqlite3.connect(name)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


class ReadByWorkers(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(4), torch.tensor(float(Path(f"shard-{0}", str(1)).read_text()))


def held(name):
    return lambda: loaders(read_natively(name))


WAYS_TO_READ = {
    "opened": ("part-1.txt", lambda: loaders(np.loadtxt(f"part-{1}.txt"))),
    "listed": ("a-1/x.db", lambda: loaders(read_natively(next(Path(f"a-{1}").iterdir())))),
    "spelled": ("factor.db", lambda: loaders(read_natively("factor.db"))),
    "held": ("deep/factor.db", held(Path("deep/factor.db"))),
    "workers": ("shard-0/1", lambda: [DataLoader(ReadByWorkers(), 4, num_workers=1)] * 2),
}


@pytest.mark.parametrize(
    "way", ["opened", "listed", "spelled", "held", pytest.param("workers", marks=pytest.mark.slow)]
)
def test_a_replaced_file_trains_again_and_an_unchanged_one_does_not(with_objects, events, way):
    name, data = WAYS_TO_READ[way]
    write(name, 1)
    first = with_objects(data=data)
    Path("notes.txt").write_text("Unrelated.")
    assert with_objects(data=data).directory == first.directory
    assert len(events("fit")) == 1
    (record,) = Path("comparisons").rglob("run.json")
    assert "pymp" not in record.read_text()  # Each worker has such a folder, for a moment.
    write(name, 3)
    second = with_objects(data=data)
    assert learned(first) != learned(second) == learned(with_objects(data=data, output="fresh"))
    assert second.directory != first.directory


@pytest.mark.slow
def test_a_file_that_is_read_once_and_kept_counts_for_the_later_runs_too(with_objects):
    read = functools.cache(lambda: np.loadtxt(f"part-{1}.txt"))
    options = {"data": lambda: loaders(read()), "seeds": 2}
    write("part-1.txt", 1)
    first = with_objects(**options)
    write("part-1.txt", 3)
    read.cache_clear()
    second = with_objects(**options)
    assert learned(first) != learned(second) == learned(with_objects(**options, output="fresh"))


def test_data_counts_inside_the_output_folder_too(with_objects, events):
    name, data = WAYS_TO_READ["opened"]
    for factor in (1, 1, 3):
        write(name, factor)
        with_objects(data=data, output=".")
    assert len(events("fit")) == 2


def test_a_folder_that_a_config_names_counts_with_all_that_is_below_it(regress, events):
    write("my notes/deep/a.txt", 1)
    regress({"data.notes": "my notes"})
    write("my notes/deep/b.txt", 1)
    regress({"data.notes": "my notes"})
    assert len(events("fit")) == 2


def test_a_file_that_only_testing_reads_counts(with_objects):
    class Tested(Sums):
        def test_dataloader(self):
            return loaders(Path(f"part-{1}").read_text())[0]

    scores = []
    for factor in (1, 3):
        write("part-1", factor)
        scores.append(with_objects(data=Tested).results["measures"][0])
    assert scores[0] != scores[1]


def test_an_interrupted_run_does_not_continue_on_other_data(with_objects, events):
    name, data = WAYS_TO_READ["opened"]
    write(name, 1)
    Path("interrupt-0.5-1").touch()
    with pytest.raises(InterruptedError):
        with_objects(data=data)
    Path("interrupt-0.5-1").unlink()
    write(name, 3)
    with_objects(data=data)
    assert [epoch for _, epoch in events("epoch")] == [0, 1, 0, 1]


@pytest.mark.slow
def test_a_file_that_is_replaced_during_a_comparison_is_named_and_caught_up_with(with_objects):
    name, data = WAYS_TO_READ["opened"]

    class Colleague(Callback):
        def on_train_end(self, trainer, module):
            Path(f"next-{1}").replace(name) if Path(f"next-{1}").exists() else None

    write(name, 1)
    write("next-1", 3)
    options = {"data": data, "trainer": {"callbacks": Colleague()}, "seeds": 2}
    assert f"{name} changed between the runs" in with_objects(**options).advice
    assert learned(with_objects(**options)) == learned(with_objects(**options, output="fresh"))


def test_what_a_run_downloads_or_writes_for_itself_is_no_change(with_objects, events):
    class Downloads(Sums):
        def prepare_data(self):
            write("cache/factor", 1)
            Path("cache/factor").read_text()

    class Samples(Callback):
        def on_train_epoch_end(self, trainer, module):
            Path("samples", os.urandom(4).hex()).touch()

    Path("samples").mkdir()
    for _ in range(2):
        done = with_objects(data=Downloads, trainer={"callbacks": Samples()}, seeds=2)
    assert (len(events("fit")), "changed" in done.advice) == (2, False)


def test_a_large_file_is_known_by_its_times():
    with Path("large").open("wb") as stream:
        stream.truncate(2**27)
    stamps = {"large": stamp("large"), "absent": stamp("absent")}
    assert changed(stamps) is None
    os.utime("large", (1e9, 1e9))
    assert changed(stamps) == "large"


def test_our_libsvm_data_is_followed(no_page, capsys):
    def scores(sign):
        for name, flip in (("train.svm", 1), ("test.svm", sign)):
            Path(name).write_text("".join(f"{y} 1:{y * flip} 2:1\n" for y in [1, -1] * 20))
        files = {"data.train_file": "train.svm", "data.test_file": "test.svm"}
        done = compare(
            ["logistic-libsvm", files, {"trainer.max_epochs": 1}], arms=["none"], seeds=1
        )
        return done.results["measures"][0]["arms"]["none"]["values"]

    assert (scores(1), scores(-1)) == ([1], [0])
    assert "test.svm has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_our_image_folders_are_followed_though_they_are_decoded_only_once(no_page, capsys):
    write_image_folder(Path("photos"), counts={"train": 30, "test": 4})
    small = {"data.root": "photos", "data.image_size": 8, "trainer.max_epochs": 1}

    def stored():
        compare(["quickstart", "image-folder", small], arms=["none"], seeds=2)
        return "are stored" in capsys.readouterr().err

    first, *_, last = sorted(Path("photos").rglob("*.png"))
    assert (stored(), stored()) == (False, True)
    shutil.copy(first, last)
    assert (stored(), stored()) == (False, True)


@pytest.mark.slow
def test_two_commands_in_one_output_share_their_runs():
    script = (
        "from lightning_sdr.experiments import compare;"
        "from tests.experiments.conftest import TASK;"
        "compare(TASK, metric='mse', seeds=3, arms=['sdr'], quiet=True)"
    )
    Path("epochs").mkdir()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    both = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [one.wait() for one in both] == [0, 0]
    assert len(list(Path("epochs").iterdir())) == 2 * 3 * 3
    (folder,) = Path("comparisons").glob("*-*")
    assert {path.name for path in folder.iterdir()} == {
        "results.json",
        "results.csv",
        "report.html",
    }
