"""What is stored of a run, and what a resume does with it."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_sdr.experiments.records import RUN, Probe
from tests.experiments import own_code
from tests.experiments.conftest import FIRST, NOISY_ARMS, learned

FIXTURES = Path(__file__).parents[1] / "fixtures"


def run_folder(done):
    return done.directory / "runs" / done.results["arms"][0]["runs"][0]


@pytest.mark.slow
def test_scores_taken_later_equal_those_taken_at_once(regress, events):
    task, asked = {"model.batch_norm": True}, {"weight_noise": [0.3], "noise_draws": 1}
    later = regress(task, **asked, resume=regress(task).directory)
    assert len(events("fit")) == 1
    assert learned(later) == learned(regress(task, **asked))


def interrupt(regress, **options):
    Path("interrupt-0.5-2").touch()
    with pytest.raises(InterruptedError):
        regress(arms=NOISY_ARMS, **options)
    Path("interrupt-0.5-2").unlink()
    own_code.EVENTS.clear()


@pytest.mark.slow
def test_a_resume_continues_inside_the_interrupted_run(regress, events):
    unbroken = regress(arms=NOISY_ARMS, early_stopping=True, output="unbroken")
    interrupt(regress, early_stopping=True)
    assert learned(regress(arms=NOISY_ARMS, early_stopping=True, resume=FIRST)) == learned(unbroken)
    assert [epoch for _, epoch in events("epoch")] == [2]
    assert not list(Path("comparisons").rglob("*.ckpt"))


def test_a_damaged_checkpoint_is_named_and_its_run_starts_again(regress, events):
    interrupt(regress)
    (checkpoint,) = Path("comparisons").rglob("*.ckpt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    with pytest.warns(UserWarning, match=f"{checkpoint.name} is damaged"):
        regress(arms=NOISY_ARMS, resume=FIRST)
    assert [epoch for _, epoch in events("epoch")] == [0, 1, 2]


def test_weights_with_one_changed_bit_are_trained_again(regress, events):
    weights = run_folder(regress()) / "weights.pt"
    whole = weights.read_bytes()
    place = whole.index(torch.load(weights)["last"]["network.0.weight"].numpy().tobytes())
    weights.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    with pytest.warns(UserWarning, match="weights.pt is damaged"):
        regress(weight_noise=[0.1], resume=FIRST)
    assert (len(events("fit")), weights.read_bytes()) == (2, whole)


def test_an_edited_record_is_named_with_its_field(regress):
    record = run_folder(regress()) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"diverged": "perhaps"}))
    with pytest.raises(ValueError, match=f"{record} is damaged.*diverged.*delete its folder"):
        regress(resume=FIRST)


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
    regress(**options, resume=FIRST)
    assert len(events("fit")) == 2
    assert {path.name for path in FIRST.glob("runs/*/*")} == {"run.json"}


def test_keeping_no_weights_leaves_those_that_were_kept_before(regress):
    weights = run_folder(regress()) / "weights.pt"
    regress(weight_noise=[0.1], keep_weights=False, resume=FIRST)
    assert torch.load(weights, weights_only=True)["last"]


@pytest.mark.parametrize(("version", "grid"), [(2, "torchao"), (3, "signed")])
def test_a_run_stored_in_a_later_format_is_read_with_its_grid(version, grid):
    finished = RUN.read(FIXTURES / f"run-v{version}.json")
    probe = Probe("test", bits=3, group_size=8, grid=grid)
    assert finished.metrics(probe).keys() == {"loss", "accuracy"}


def test_a_run_stored_in_the_first_format_is_still_read():
    (path,) = (FIXTURES / "comparisons-v1").rglob("run.json")
    assert RUN.read(path).history.curves == {"train/loss": [(9, 1.0, 0.5)]}
