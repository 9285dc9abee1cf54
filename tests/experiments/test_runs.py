"""What is reused between comparisons, and what never is."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_sdr.experiments import training
from lightning_sdr.experiments.runs import Run, Store, users_code
from lightning_sdr.experiments.scoring import Probe, stored_scores
from tests.experiments import own_code

ARMS = {"none": {"model.rate": 0.0}, "noisy": ["dropout", "sdr"]}
CONFIG = {"trainer": {"max_epochs": 1}, "model": {"class_path": "a.B", "init_args": {"lr": 0.1}}}


def learned(done):
    return done.results["measures"], [arm["curves"] for arm in done.results["arms"]]


def test_only_what_is_new_is_trained(regress, events):
    regress()
    regress(seeds=2)
    assert len(events("fit")) == 2
    regress("{seed_everything: 7, trainer: {enable_progress_bar: true}}", seeds=2, arms=["dropout"])
    assert len(events("fit")) == 4


def test_a_changed_config_neither_reuses_nor_overwrites(regress, events):
    first = regress()
    before = {path: path.read_bytes() for path in Path("comparisons").rglob("*.*")}
    second = regress({"data.jitter": 0.5})
    assert len(events("fit")) == 2
    assert second.directory != first.directory
    assert second.results["measures"] != first.results["measures"]
    assert {path: path.read_bytes() for path in before} == before


def test_a_rerun_continues_inside_the_interrupted_run(regress, events, monkeypatch):
    monkeypatch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    unbroken = regress(arms=ARMS, early_stopping=True, output="unbroken")
    Path("interrupt-0.5-2").touch()
    with pytest.raises(InterruptedError):
        regress(arms=ARMS, early_stopping=True)
    Path("interrupt-0.5-2").unlink()
    own_code.EVENTS.clear()
    assert learned(regress(arms=ARMS, early_stopping=True)) == learned(unbroken)
    assert [epoch for _, epoch in events("epoch")] == [2]
    assert not list(Path("comparisons").rglob("*.ckpt"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_rerun_continues_after_a_kill(regress, events):
    script = (
        "from lightning_sdr.experiments import compare, training;"
        "from tests.experiments.conftest import TASK;"
        "training.SECONDS_BETWEEN_CHECKPOINTS = 0;"
        f"compare(TASK, metric='mse', seeds=1, arms={ARMS})"
    )
    Path("kill-0.5-1").touch()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    killed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()
    Path("kill-0.5-1").unlink()
    continued = regress(arms=ARMS)
    assert [epoch for _, epoch in events("epoch")] == [1, 2]
    assert learned(continued) == learned(regress(arms=ARMS, output="unbroken"))


@pytest.mark.slow
def test_parallel_jobs_give_the_same_results_from_other_processes(regress, events):
    parallel = regress(arms=ARMS, seeds=2, jobs=2, output="parallel")
    assert events("fit") == []
    assert learned(parallel) == learned(regress(arms=ARMS, seeds=2))


def test_editing_the_users_classes_changes_the_key_but_a_comment_does_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    keys = []
    for source in (
        "class Net: width = 1",
        "# Wider?\nclass Net:\n    width = 1\nif __name__ == '__main__':\n    print(Net)",
        "class Net: width = 2",
    ):
        Path("edited_net.py").write_text(source)
        keys.append(users_code({"model": {"class_path": "edited_net.Net"}}))
    del sys.modules["edited_net"]
    assert keys[0] == keys[1] != keys[2]
    assert users_code({"optimizer": {"class_path": "torch.optim.Adam"}}) == ""


def test_a_run_stored_in_the_first_format_is_still_found_and_read():
    store, run = Store(Path(__file__).parents[1] / "fixtures" / "comparisons-v1"), Run(CONFIG, 3)
    assert store.record(run)["history"]["steps"] == 9
    assert stored_scores(run, store, Probe("test", refreshed=True, bits=3)) == {"mse": 0.25}
