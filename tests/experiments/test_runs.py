"""What is stored of a run, what is reused between comparisons, and what never is."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_sdr.experiments import run_spec
from lightning_sdr.experiments.records import RUN, Probe
from tests.experiments import own_code
from tests.experiments.conftest import NOISY_ARMS, learned

FIXTURES = Path(__file__).parents[1] / "fixtures"


def run_folder(done):
    return Path("comparisons/runs", done.results["arms"][0]["runs"][0])


@pytest.mark.slow
def test_only_what_is_new_is_trained(regress, events):
    regress()
    regress(seeds=2, weight_noise=[0.1])
    assert len(events("fit")) == 2
    regress("{seed_everything: 7, trainer: {enable_progress_bar: true}}", seeds=2, arms=["dropout"])
    assert len(events("fit")) == 4


def test_a_new_revision_of_ours_trains_again(regress, events, monkeypatch):
    regress()
    monkeypatch.setattr(run_spec, "REVISION", run_spec.REVISION + 1)
    regress()
    assert len(events("fit")) == 2


def test_a_changed_config_neither_reuses_nor_overwrites(regress, events):
    first = regress()
    before = {path: path.read_bytes() for path in Path("comparisons").rglob("*.*")}
    second = regress({"data.jitter": 0.5})
    assert len(events("fit")) == 2
    assert second.directory != first.directory
    assert second.results["measures"] != first.results["measures"]
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_scores_taken_later_equal_those_taken_at_once(regress):
    task, asked = {"model.batch_norm": True}, {"weight_noise": [0.3], "noise_draws": 1}
    regress(task)
    assert learned(regress(task, **asked)) == learned(regress(task, **asked, output="at once"))


def interrupt(regress, **options):
    Path("interrupt-0.5-2").touch()
    with pytest.raises(InterruptedError):
        regress(arms=NOISY_ARMS, **options)
    Path("interrupt-0.5-2").unlink()
    own_code.EVENTS.clear()


@pytest.mark.slow
def test_a_rerun_continues_inside_the_interrupted_run(regress, events):
    unbroken = regress(arms=NOISY_ARMS, early_stopping=True, output="unbroken")
    interrupt(regress, early_stopping=True)
    assert learned(regress(arms=NOISY_ARMS, early_stopping=True)) == learned(unbroken)
    assert [epoch for _, epoch in events("epoch")] == [2]
    assert not list(Path("comparisons").rglob("*.ckpt"))


def test_a_damaged_checkpoint_is_named_and_its_run_starts_again(regress, events):
    interrupt(regress)
    (checkpoint,) = Path("comparisons").rglob("*.ckpt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    with pytest.warns(UserWarning, match=f"{checkpoint.name} is damaged"):
        regress(arms=NOISY_ARMS)
    assert [epoch for _, epoch in events("epoch")] == [0, 1, 2]


def test_weights_with_one_changed_bit_are_trained_again(regress, events):
    weights = run_folder(regress()) / "weights.pt"
    whole = weights.read_bytes()
    place = whole.index(torch.load(weights)["last"]["network.0.weight"].numpy().tobytes())
    weights.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    with pytest.warns(UserWarning, match="weights.pt is damaged"):
        regress(weight_noise=[0.1])
    assert (len(events("fit")), weights.read_bytes()) == (2, whole)


def test_an_edited_record_is_named_with_its_field(regress):
    record = run_folder(regress()) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"diverged": "perhaps"}))
    with pytest.raises(ValueError, match=f"{record} is damaged.*diverged.*delete its folder"):
        regress()


class Tied(own_code.Regressor):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 100), nn.Linear(100, 1000)
        self.head.weight = self.embedding.weight


def test_a_finished_run_is_little_larger_than_its_model(with_objects):
    done = with_objects(model=Tied, early_stopping=True)
    size = sum(path.stat().st_size for path in run_folder(done).rglob("*"))
    assert 1 < size / sum(weight.nbytes for weight in Tied().parameters()) < 1.1


@pytest.mark.slow
def test_no_weights_need_be_kept_and_none_are_trained_twice_for_that(regress, events):
    options = {"grid": {"model.lr": [1e-5, 0.05]}, "early_stopping": True, "keep_weights": False}
    regress(**options)
    regress(**options)
    assert len(events("fit")) == 2
    assert {path.name for path in Path("comparisons/runs").glob("*/*")} <= {"run.json", "lock"}


def test_keeping_no_weights_leaves_those_that_were_kept_before(regress):
    weights = run_folder(regress()) / "weights.pt"
    regress(weight_noise=[0.1], keep_weights=False)
    assert torch.load(weights, weights_only=True)["last"]


@pytest.mark.parametrize(("version", "grid"), [(2, "torchao"), (3, "signed")])
def test_a_run_stored_in_a_later_format_is_read_with_its_grid(version, grid):
    finished = RUN.read(FIXTURES / f"run-v{version}.json")
    probe = Probe("test", bits=3, group_size=8, grid=grid)
    assert finished.metrics(probe).keys() == {"loss", "accuracy"}


def test_a_run_stored_in_the_first_format_is_still_read():
    (path,) = (FIXTURES / "comparisons-v1").rglob("run.json")
    assert RUN.read(path).history.curves == {"train/loss": [(9, 1.0, 0.5)]}
