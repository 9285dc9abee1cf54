"""The papers' comparisons: planned at full size, and run at toy size in slices."""

import signal
import sys
from pathlib import Path

import pytest

from lightning_sdr.experiments import compare
from lightning_sdr.experiments.judge.usage import usage
from lightning_sdr.experiments.plan.planning import make_plan
from lightning_sdr.experiments.plan.settings import paper_comparisons
from tests.data.stand_ins import work_offline, write_torchvision_sets
from tests.experiments.conftest import learned
from tests.experiments.own_code import Slices

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", paper_comparisons())
def test_each_has_its_papers_arms_beside_a_control(name):
    plan = make_plan({"config": name})
    method, settings = ("sdr", 1) if name.startswith("sdr") else ("evolutional-dropout", 4)
    assert list(plan.distinct_arms) == ["none", "dropout", method]
    assert (plan.settings.name, len(plan.arms["none"])) == (name, settings)
    assert "papers" not in usage(plan.arms[method][0])


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.parametrize(
    ("name", "small", "runs"),
    [("sdr-table-cifar100", {"model.depth": 7}, 3), ("dropout-figure3-mnist", {}, 12)],
)
def test_a_stopped_one_loses_only_the_epoch_that_it_was_in(
    name, small, runs, events, no_page, monkeypatch
):
    work_offline(monkeypatch)
    write_torchvision_sets(Path.cwd())
    toy = {"data.root": ".", "data.batch_size": 2, "trainer.accelerator": "cpu", **small}
    toy |= {f"trainer.limit_{split}_batches": 1 for split in ("train", "val", "test")}
    config = [name, toy, {"trainer.max_epochs": 2, "trainer.callbacks": [{"class_path": Slices}]}]
    folder = Path("comparisons", f"{name}-1")
    for resume in (None, folder):
        Path("time-is-up").touch()
        with pytest.raises(SystemExit) as stopped:
            compare(config, seeds=1, quiet=True, resume=resume)
        assert stopped.value.code == 128 + signal.SIGTERM
    sliced = compare(config, seeds=1, quiet=True, resume=folder)
    assert [epoch for _, epoch in events("step")] == [0, 1, 1, 1] + [0, 1] * (runs - 1)
    assert learned(sliced) == learned(compare(config, seeds=1, quiet=True, output="unbroken"))
