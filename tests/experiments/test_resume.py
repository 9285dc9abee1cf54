"""Every run is trained, unless the user asks to go on in an earlier comparison's folder."""

import json
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EarlyStopping
from omegaconf import OmegaConf

from lightning_sdr import RelativeNoise, WeightNoiseCallback
from lightning_sdr._output import occupying
from lightning_sdr.experiments.run.folder import read_mark
from tests.experiments.conftest import FIRST, learned
from tests.experiments.own_code import Regressor

FIXTURES = Path(__file__).parents[1] / "fixtures"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_without_resume_a_change_that_nothing_shows_still_counts(with_objects, monkeypatch):
    def model():
        return Regressor(lr=float(os.environ[f"APP_{'rate'.upper()}"]))

    monkeypatch.setenv("APP_RATE", "0.05")
    first = with_objects(model=model)
    before = contents(first.directory)
    monkeypatch.setenv("APP_RATE", "0.00001")
    second = with_objects(model=model)
    assert (first.directory, second.directory) == (FIRST, Path("comparisons/sums-2"))
    assert learned(second) == learned(with_objects(model=lambda: Regressor(lr=1e-5)))
    assert learned(second) != learned(first)
    assert contents(first.directory) == before


def test_a_resume_trains_only_what_is_new_and_keeps_the_earlier_results(regress, events):
    first = regress()
    regress(resume=FIRST)
    assert (len(events("fit")), list(FIRST.glob("results-*"))) == (1, [])
    unimportant = "{seed_everything: 7, trainer: {enable_progress_bar: false}}"
    asked = {"seeds": 2, "arms": ["none", "no-dropout"]}
    more = regress(unimportant, **asked, resume=str(FIRST), output="elsewhere")
    assert (len(events("fit")), more.directory) == (4, FIRST)
    assert json.loads((FIRST / "results-1.json").read_text()) == first.results
    assert learned(more) == learned(regress(**asked))


@dataclass
class Experiment:
    inner: object

    def model(self):
        return Regressor()


MANY = {f"option_{index}": index for index in range(200)}


def nested(size):
    return Experiment(Experiment({"optimizer": [Experiment(size)]}))


def unresolved(size):
    return OmegaConf.create({"lr": size, "checkpoint": "???"})


def from_settings(settings):
    return Regressor()


def with_default(size):
    class Net(Regressor):
        def __init__(self, lr=size):
            super().__init__(lr=lr)

    return Net


def noise(ratio):
    return {"arms": {"a": WeightNoiseCallback(RelativeNoise(ratio))}}


@pytest.mark.parametrize(
    "setting",
    [
        lambda size: {"trainer": {"gradient_clip_val": size}},
        lambda size: {"trainer": {"callbacks": [EarlyStopping("val_mse", min_delta=size)]}},
        lambda size: {"model": partial(Regressor, lr=size)},
        lambda size: {"model": lambda lr=size: Regressor(lr=lr)},
        lambda size: {"model": Regressor, "arms": {"a": {"model.lr": size}}},
        lambda size: {"arms": {"a": ["sdr", {"sdr.beta": size}]}},
        noise,
        lambda size: {"model": partial(from_settings, settings=nested(size))},
        lambda size: {"model": partial(from_settings, Namespace(**MANY, lr=size))},
        lambda size: {"model": partial(from_settings, unresolved(size))},
        lambda size: {"model": Experiment(size).model},
        lambda size: {"model": with_default(size)},
    ],
)
def test_a_setting_that_visibly_differs_is_trained_again(with_objects, events, setting):
    with_objects(**setting(0.01))
    with_objects(**setting(0.01), resume=FIRST)
    assert len(events("fit")) == 1
    with_objects(**setting(0.02), resume=FIRST)
    assert len(events("fit")) == 2


KEY_IN_A_NEW_PROCESS = """
import logging, os
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning_sdr import StochasticDeltaRule
from lightning_sdr.experiments.plan.planning import make_plan
from tests.experiments.own_code import Regressor

stopper = EarlyStopping("val_mse")
stopper.journal, stopper.itself = logging.getLogger("mine"), stopper
trainer = {"callbacks": [ModelCheckpoint(f"models/{os.getpid()}"), stopper]}
arms = {"a": [StochasticDeltaRule(), {"model.parts": {"query", "key", "value", "output"}}]}
given = {"model": lambda parts=(): Regressor(), "trainer": trainer, "arms": arms, "metric": "mse"}
print(make_plan(given).arms["a"][0].run.key)
"""


@pytest.mark.slow
def test_a_run_is_known_again_in_another_process():
    def key(hash_seed):
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", KEY_IN_A_NEW_PROCESS]
        return subprocess.check_output(command, env=os.environ | variables)

    assert key("1") == key("2")


def test_a_changed_config_is_trained_again_and_the_user_is_told(regress, events, capsys):
    regress()
    changed = regress({"data.jitter": 0.5}, resume=FIRST, quiet=False)
    assert "0 of 1 are stored" in capsys.readouterr().err
    assert learned(changed) == learned(regress({"data.jitter": 0.5}))


def test_what_an_object_holds_is_not_written_down(with_objects):
    class Notifier(EarlyStopping):
        def __init__(self, token):
            super().__init__("val_mse")
            self.token = token

    task = {"model": lambda key="hunter2": Regressor(), "arms": {"a": Notifier("hunter2")}}
    done = with_objects(**task)
    assert not any(b"hunter2" in text for text in contents(done.directory).values())


def test_an_interruption_says_how_to_go_on_even_when_quiet(regress, capsys):
    Path("interrupt-0.5-1").touch()
    with pytest.raises(InterruptedError):
        regress()
    assert f"call compare again with resume={str(FIRST)!r}" in capsys.readouterr().err


def test_a_refusal_before_any_work_leaves_no_folder(regress, capsys):
    with pytest.raises(ValueError, match="not logged"):
        regress(metric="accuracy")
    assert (list(Path("comparisons").iterdir()), capsys.readouterr().err) == ([], "")


@pytest.mark.parametrize(
    ("folder", "message"),
    [("nowhere", "nowhere is no folder"), (".", "holds no comparison.json"), (3, "local folder")],
)
def test_only_a_comparisons_folder_is_resumed(regress, folder, message):
    with pytest.raises(ValueError, match=message):
        regress(resume=folder)
    assert not list(Path().iterdir())


def test_a_folder_that_is_in_use_is_refused(regress):
    regress()
    with occupying(FIRST), pytest.raises(ValueError, match="Another process"):
        regress(resume=FIRST)


def test_a_folder_of_the_first_format_is_resumed(regress):
    folder = shutil.copytree(FIXTURES / "comparison-v1", Path("old"))
    assert read_mark(folder).arguments == ["--config", "quickstart"]
    assert regress(resume=folder).directory == folder
