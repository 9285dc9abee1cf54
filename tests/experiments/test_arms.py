"""From what a user writes to the arms' configs, with no training."""

import re
from pathlib import Path

import pytest

from lightning_sdr.data import DigitsDataModule
from lightning_sdr.experiments.arms import plan_arms
from lightning_sdr.experiments.metrics import bare_name, known_mode
from lightning_sdr.experiments.settings import gather
from lightning_sdr.models import LitMLP
from tests.experiments import own_code
from tests.experiments.conftest import TASK


def plan(config, **options):
    _, arms, _ = plan_arms(gather(config, options))
    return {arm.name: arm.candidates for arm in arms}


def model(run):
    return run.config["model"]["init_args"]


def test_a_methods_flags_reach_only_its_arms():
    flags = ["--sdr.beta", "0.2", "--model.dropout=0.3", "--model.learning_rate", "0.01"]
    arms = plan(["quickstart", *flags], arms=["sdr", "dropout", "sdr+dropout"])
    runs = [run for (run,) in arms.values()]
    assert [(run.config["sdr"] or {}).get("beta") for run in runs] == [None, 0.2, None, 0.2]
    assert [model(run)["dropout"] for run in runs] == [0, 0, 0.3, 0.3]
    assert {model(run)["learning_rate"] for run in runs} == {0.01}


def test_a_recipe_brings_its_papers_arms():
    arms = plan("bn-comparison-cifar10")
    options = [(model(run)["batch_norm"], model(run)["dropout"]) for (run,) in arms.values()]
    assert options == [(False, 0), (True, 0), (True, 0.5), (False, 0.5)]


def test_the_documented_file_states_a_whole_comparison_even_as_windows_saves_it():
    page = (Path(__file__).parents[2] / "docs" / "compare.md").read_text(encoding="utf-8")
    text = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].replace("0.003", "3e-3")
    Path("study.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    settings = gather(["study.yaml", {"trainer.max_epochs": 7}], {"seeds": 3})
    assert (settings.name, settings.seeds, settings.bits) == ("study", [0, 1, 2], [4, 3])
    base, (none, _, sustained, adam), baseline = plan_arms(settings)
    assert (base["trainer"]["max_epochs"], baseline) == (7, "none")
    assert base["data"]["init_args"]["label_noise"] == 0.3
    assert [model(run)["weight_decay"] for run in none.candidates] == [0.0001, 0.003]
    assert [run.config["sdr"]["noise_ratio"] for run in sustained.candidates] == [0.3, 0.6]
    assert adam.candidates[1].config["optimizer"]["init_args"]["lr"] == 0.003


def test_an_arms_grid_multiplies_the_shared_one():
    arms = {"a": [{"grid": [{"model.momentum": 0.1}, {"model.momentum": 0.2}]}]}
    runs = plan("quickstart", arms=arms, grid={"model.learning_rate": [1, 2]})["a"]
    tried = [(model(run)["learning_rate"], model(run)["momentum"]) for run in runs]
    assert tried == [(1, 0.1), (1, 0.2), (2, 0.1), (2, 0.2)]


def test_a_users_dropout_stays_on_in_an_arm_that_sets_its_rate():
    arms = plan(TASK, metric="mse", arms={"lr": {"model.lr": 1}, "light": {"model.rate": 0.1}})
    assert [run.dropout_off for (run,) in arms.values()] == [True, False]


def test_a_rate_that_another_layer_already_has_is_still_the_arms_own():
    task = TASK | {"model": own_code.TwoRates}
    arms = plan(task, metric="mse", arms={"none": [], "light": {"model.rate": 0.1}})
    assert [run.dropout_off for (run,) in arms.values()] == [True, False]


def test_a_shared_grid_over_a_users_rate_leaves_the_control_without_dropout():
    arms = plan(TASK, metric="mse", arms=["dropout", "sdr"], grid={"model.rate": [0.1, 0.3]})
    off = {name: [run.dropout_off for run in runs] for name, runs in arms.items()}
    assert off == {"none": [True, True], "dropout": [False, False], "sdr": [True, True]}


def test_our_model_without_a_recipe_is_taken_as_written():
    task = {"model": LitMLP, "data": DigitsDataModule, "model.dropout": 0.5}
    off = {name: run.dropout_off for name, (run,) in plan(task).items()}
    assert off == {"none": True, "dropout": False, "evolutional-dropout": False, "sdr": True}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ([], {}, "needs a config"),
        ("quickstart", {"arms": ["sdrr"]}, "did you mean 'sdr'"),
        ("quickstart", {"baseline": "control"}, "baseline must be one of 'none', 'dropout'"),
        ("quickstart", {"seeds": 0}, "seeds must be an integer of at least 1"),
        ("quickstart", {"seeds": [1, 1]}, "distinct seeds"),
        ("quickstart", {"seeds": 2, "tuning_seeds": 3}, r"tuning_seeds must be .* \[1, 2\]"),
        ("quickstart", {"bits": [1]}, "bits must be an integer of at least 2"),
        ("quickstart", {"weight_noise": [-0.1]}, "weight_noise must be a finite number above 0"),
        ("quickstart", {"metric": "score"}, "--mode min or --mode max"),
        ("quickstart", {"name": "../up"}, "usable as a folder's name"),
        ("quickstart", {"grid": {"model.momentum": 0.9}}, "a list of values"),
        ("quickstart", {"grid": {"sdr.beta": [0.1, 0.2]}}, "add noise to the control"),
        ("quickstart", {"grid": {"model.dropout": [0.1, 0.2]}}, "add noise to the control"),
        (
            "quickstart",
            {"arms": {"none": [], "sdr": ["sdr", {"grid": {"sdr.beta": [0.1, 0.2]}}]}},
            "equally many settings, got none 1, sdr 2",
        ),
        (["quickstart", "sdr"], {}, "the control would have it too"),
        (["quickstart", "dropout"], {}, "switches model.dropout on, so the control"),
        (["quickstart", "sdr", "{compare: {arms: {none: []}}}"], {}, "switches sdr on"),
        (["quickstart", "sdr", "{compare: {arms: {plain: []}}}"], {"arms": ["dropout"]}, "sdr on"),
        (["quickstart", {"seed_everything": 3}], {}, "give seeds"),
        (["quickstart", {"sdr.beta": 0.1}], {"arms": ["dropout"]}, "no arm uses that method"),
        (["quickstart", "{compare: {seed: 3}}"], {}, "no option 'seed'; the nearest is 'seeds'"),
        (["quickstart", {"ckpt_path": "last.ckpt"}], {}, "takes no ckpt_path"),
        ({"model": object()}, {}, "must be a class or plain data"),
        ([3], {}, "takes config names, paths and mappings"),
    ],
)
def test_bad_input_is_named(config, options, message):
    with pytest.raises(ValueError, match=message):
        plan(config, **options)


@pytest.mark.parametrize("name", ["val/f1", "val_f1", "test_f1_epoch", "f1/val", "valid.f1", "f1"])
def test_a_metric_is_found_under_its_usual_spellings(name):
    assert bare_name(name) == "f1"


def test_a_direction_is_guessed_only_where_the_name_is_clear():
    names = ["top5_accuracy", "MSE", "top1_error", "glossary"]
    assert [known_mode(name) for name in names] == ["max", "min", None, None]
