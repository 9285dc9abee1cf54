"""Comparisons of a user's own objects: factories, and callbacks as arms."""

import inspect
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import lightning_sdr
from lightning_sdr import RelativeNoise, Rounding, StochasticDeltaRule, WeightNoiseCallback
from lightning_sdr.experiments import compare
from lightning_sdr.experiments.judge.usage import usage
from lightning_sdr.experiments.options import FLAGS, NAMES
from lightning_sdr.experiments.plan.planning import make_plan
from tests.experiments.conftest import FIRST
from tests.experiments.own_code import EVENTS, Points, Regressor, Sums, Walker


@pytest.mark.slow
def test_each_factory_is_called_once_a_run_after_seeding_and_dropout_stays_on(with_objects, events):
    seeds = []

    def seeded(make):
        return lambda: seeds.append(torch.initial_seed()) or make()

    arms = {"as is": [], "noise": [WeightNoiseCallback(RelativeNoise(0.1))]}
    options = {"model": seeded(Regressor), "data": seeded(Sums), "arms": arms, "seeds": [3, 8]}
    done = with_objects(**options, weight_noise=[0.1], noise_draws=1)
    assert seeds == [3] * 4 + [8] * 4
    assert [module.dropout.p for module, _ in events("fit")] == [0.5] * 4
    assert done.results["measures"][0]["arms"]["noise"]["difference"] != 0
    with_objects(**options, resume=done.directory)
    assert len(seeds) == 8


def test_each_run_gets_a_fresh_copy_of_its_callbacks(with_objects):
    epochs = []

    class Counter(Callback):
        count = 0

        def on_train_epoch_end(self, trainer, module):
            self.count += 1
            epochs.append(self.count)

    with_objects(arms={"counted": Counter()}, seeds=2)
    assert epochs == [1, 2, 1, 2]


@pytest.mark.slow
def test_the_advised_lines_make_the_arms_callback_again(with_objects):
    noise = WeightNoiseCallback(RelativeNoise(0.25), exclude="*.bias")
    done = with_objects(
        arms={"own": [noise], "named": ["sdr", {"sdr.beta": 0.2}], "analog": "analog"}
    )
    pasted = {}
    for arm in done.results["arms"]:
        exec(arm["usage"], made := {})
        pasted[arm["name"]] = made["callbacks"]
    again = with_objects(arms=pasted, output="pasted")
    assert again.results["measures"] == done.results["measures"]


def test_the_advised_lines_have_no_argument_that_the_user_does_not_need(with_objects):
    arms = {"own": [WeightNoiseCallback(Rounding(bits=2))]}
    (own,) = with_objects(arms=arms).results["arms"]
    assert "[WeightNoiseCallback(rule=Rounding(bits=2))]" in own["usage"]
    named = with_objects(arms=["rounding"], bits=[3]).results["arms"][-1]
    assert "[WeightNoiseCallback(rule=Rounding(bits=3, grid='signed'))]" in named["usage"]


@pytest.mark.parametrize(
    "line",
    [
        "StochasticDeltaRule()",
        "StochasticDeltaRule(noise_ratio=0.3)",
        "StochasticDeltaRule(max_ratio=None)",
        "EvolutionalDropoutCallback()",
        "EvolutionalDropoutCallback(p=0.2, after='network.1', sampler='bernoulli')",
        "WeightNoiseCallback(rule=DeltaRule(beta=0.2))",
        "WeightNoiseCallback(rule=AnalogNoise(ratio=0.05))",
        "WeightNoiseCallback(rule=AbsoluteNoise(sigma=0.1, distribution='uniform'))",
        "WeightNoiseCallback(rule=Rounding(bits=(2, 4), deploy_bits=4))",
    ],
)
def test_a_callback_object_is_advised_as_it_was_written(line):
    callback = eval(line, {name: getattr(lightning_sdr, name) for name in lightning_sdr.__all__})
    plan = make_plan({"model": Regressor, "metric": "mse", "arms": {"own": callback}})
    assert f"callbacks = [{line}]" in usage(plan.arms["own"][0])


def test_a_warning_that_every_run_repeats_is_shown_once(with_objects):
    class Grumbler(Callback):
        def on_train_start(self, trainer, module):
            warnings.warn("The same again.", stacklevel=1)

    with pytest.warns(UserWarning, match="The same again") as shown:
        with_objects(arms={"grumbling": Grumbler()}, seeds=2)
    assert len(shown) == 1


@pytest.mark.slow
def test_noise_among_the_trainers_callbacks_becomes_an_arm(with_objects, regress, events):
    task = {"metric": "error", "arms": {"none": []}}
    with_objects(model=Walker, data=None, trainer={"callbacks": StochasticDeltaRule()}, **task)
    config = {"model": Walker, "trainer.callbacks": [{"class_path": StochasticDeltaRule}]}
    done = compare({"trainer.max_epochs": 1, **config}, seeds=1, quiet=True, **task)
    assert ["StochasticDeltaRule" in names for _, names in events("fit")] == [False, True] * 2
    assert list(done.verdicts) == ["own-noise"]


def test_noise_that_the_module_brings_is_refused(with_objects):
    class Noisy(Regressor):
        def configure_callbacks(self):
            return StochasticDeltaRule()

    with pytest.raises(ValueError, match="configure_callbacks adds StochasticDeltaRule"):
        with_objects(model=Noisy)


def test_the_trainers_own_objects_write_nothing(with_objects):
    callbacks = [ModelCheckpoint("models"), TQDMProgressBar()]
    with_objects(
        trainer={"callbacks": callbacks, "logger": CSVLogger("logs"), "profiler": "simple"}
    )
    assert [path.name for path in Path().iterdir()] == ["comparisons"]


def test_a_grid_reaches_a_factorys_arguments_and_loaders_can_be_the_data(with_objects):
    loaders = tuple(DataLoader(Points(seed, 32), batch_size=16) for seed in range(2))
    done = with_objects(model=Regressor, data=lambda: loaders, grid={"model.lr": [1e-6, 0.05]})
    assert done.results["arms"][0]["chosen"] == {"model.lr": 0.05}
    assert "a little optimistic" in done.advice


def test_a_factory_and_the_trainer_get_the_very_objects_that_were_given(with_objects, events):
    got = []

    def model(kind, size=None, where=None):
        got.append((kind, size, where))
        return Regressor()

    values = {"model.size": (2, 3), "model.where": Path("a")}
    arms = {"a": [values, {"trainer.max_time": timedelta(microseconds=1)}]}
    task = {"model": lambda kind=None, **more: model(kind, **more), "arms": arms}
    with_objects(**task, grid={"model.kind": [torch.nn.ReLU, torch.nn.GELU]})
    assert got[:2] == [(torch.nn.ReLU, (2, 3), Path("a")), (torch.nn.GELU, (2, 3), Path("a"))]
    assert all(epoch == 0 for _, epoch in events("epoch"))


def test_objects_that_look_alike_are_still_different_arms_and_settings(with_objects, events):
    first, second = (lambda: None for _ in range(2))
    rates = {first: 0.1, second: 0.2}
    task = {"model": lambda pick=first: Regressor(rates[pick])}
    with_objects(**task, arms={"a": {"model.pick": first}, "b": {"model.pick": second}})
    with_objects(**task, grid={"model.pick": [first, second]})
    assert [module.rate for module, _ in events("fit")] == [0.1, 0.2] * 2


def test_the_trainers_objects_reach_the_runs_of_a_config(regress, events):
    class Counter(Callback):
        def on_train_epoch_end(self, trainer, module):
            EVENTS.append(("counted", module, trainer.current_epoch))

    regress(trainer={"max_epochs": 2, "callbacks": Counter()})
    assert [epoch for _, epoch in events("counted")] == [0, 1]


def test_a_rounding_callback_is_validated_at_its_exact_weights_like_the_others(with_objects):
    done = with_objects(arms={"own": WeightNoiseCallback(Rounding(2))}, validation_only=True)
    curve = done.results["arms"][0]["curves"]["val/mse"]["mean"]
    assert curve[-1] == pytest.approx(done.results["measures"][0]["arms"]["own"]["mean"], rel=1e-3)


def test_a_run_continues_whatever_objects_its_hyperparameters_hold(with_objects, events):
    class Configured(Regressor):
        def __init__(self, activation):
            super().__init__()
            self.save_hyperparameters()

    Path("interrupt-0.5-1").touch()
    with pytest.raises(InterruptedError):
        with_objects(model=lambda: Configured(Path("relu")))
    Path("interrupt-0.5-1").unlink()
    with_objects(model=lambda: Configured(Path("relu")), resume=FIRST)
    assert [epoch for _, epoch in events("epoch")] == [0, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"model": Regressor()}, "model must be a function that makes a fresh one"),
        (lambda: {"model": lambda: 3}, "must return a lightning.pytorch.LightningModule"),
        (lambda: {"data": lambda: 3}, "must return a lightning.pytorch.LightningDataModule"),
        (lambda: {"trainer": {"max_epoch": 3}}, "did you mean 'max_epochs'"),
        (lambda: {"trainer": {"max_epochs": "3"}}, "max_epochs must be an integer"),
        (lambda: {"arms": {"a": {"optimizer.lr": 1}}}, "makes its own optimiser"),
        (lambda: {"arms": {"a": "{trainer: {max_epochs: 1}}"}}, "can set only sdr"),
        (lambda: {"data": None, "arms": {"a": {"data.size": 1}}}, "there is no data factory"),
        (lambda: {"trainer": {"gradient_clip_val": "x"}}, "trainer: `gradient_clip_val`"),
        (lambda: {"arms": {"a": {"model": None}}}, "model must be a function"),
        (lambda: {"grid": {"model.lr": [1, 2]}}, "unexpected keyword argument 'lr'"),
        (lambda: {"arms": {"a": [RelativeNoise(0.1)]}}, "callback objects too"),
    ],
)
def test_bad_objects_are_named(with_objects, options, message):
    with pytest.raises(ValueError, match=message):
        with_objects(**options())


def test_a_trainer_in_place_of_its_arguments_is_refused():
    with pytest.raises(ValueError, match="trainer must be a mapping"):
        compare(model=Regressor, trainer=Trainer(logger=False))


def test_every_option_is_an_argument_and_is_documented():
    manual = (Path(__file__).parents[2] / "docs/compare-reference.md").read_text(encoding="utf-8")
    assert list(inspect.signature(compare).parameters) == NAMES
    assert [name for name in FLAGS if f"`{name}`" not in manual] == []
