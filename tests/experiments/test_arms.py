"""From what a user writes to the arms' configs, with no training."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_sdr import RelativeNoise, Rounding, WeightNoiseCallback
from lightning_sdr.data import DigitsDataModule
from lightning_sdr.experiments.judge.usage import usage
from lightning_sdr.experiments.metrics import bare_name, known_mode
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.plan.placement import place
from lightning_sdr.experiments.plan.planning import make_plan
from lightning_sdr.models import LitMLP
from lightning_sdr.recipes import resolve
from tests.data.stand_ins import write_image_folder
from tests.experiments import own_code
from tests.experiments.conftest import TASK


def plan(config, **options):
    arms = make_plan({"config": config, **options}).arms
    return {name: [arm.run for arm in tried] for name, tried in arms.items()}


def model(run):
    return run.config["model"]["init_args"]


def test_a_methods_flags_reach_only_its_arms():
    flags = ["--sdr.beta", "0.2", "--model.dropout=0.3", "--model.learning_rate", "0.01"]
    arms = plan(["quickstart", *flags], arms=["sdr", "dropout", "sdr+dropout"])
    runs = [run for (run,) in arms.values()]
    assert [(run.config["sdr"] or {}).get("beta") for run in runs] == [None, 0.2, None, 0.2]
    assert [model(run)["dropout"] for run in runs] == [0, 0, 0.3, 0.3]
    assert {model(run)["learning_rate"] for run in runs} == {0.01}


def test_a_rules_flag_reaches_the_arm_that_bits_add():
    made = make_plan({"config": ["quickstart", "--weight_noise.rule.grid=torchao"], "bits": [3]})
    assert made.settings.rounding_grid == "torchao"


def test_a_recipe_brings_its_papers_arms():
    arms = plan("bn-comparison-cifar10")
    options = [(model(run)["batch_norm"], model(run)["dropout"]) for (run,) in arms.values()]
    assert options == [(False, 0), (True, 0), (True, 0.5), (False, 0.5)]
    factors = [run.build().model.classifier_decay_factor for (run,) in arms.values()]
    assert factors == [250, 1, 1, 250]  # At 250, the BatchNorm arms underfit.


def test_the_documented_file_states_a_whole_comparison_even_as_windows_saves_it():
    page = (Path(__file__).parents[2] / "docs" / "compare.md").read_text(encoding="utf-8")
    text = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].replace("0.003", "3e-3")
    Path("study.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    made = make_plan({"config": ["study.yaml", {"trainer.max_epochs": 7}], "seeds": 3})
    assert (made.settings.name, made.settings.seeds, made.settings.bits) == (
        "study",
        [0, 1, 2],
        [3, 4],
    )
    assert (made.config["trainer"]["max_epochs"], made.settings.baseline) == (7, "none")
    assert made.config["data"]["init_args"]["label_noise"] == 0.3
    none, _, sustained, adam = ([one.run for one in tried] for tried in made.arms.values())
    assert [model(run)["weight_decay"] for run in none] == [0.0001, 0.003]
    assert [run.config["sdr"]["noise_ratio"] for run in sustained] == [0.3, 0.6]
    assert adam[1].config["optimizer"]["init_args"]["lr"] == 0.003


@pytest.mark.parametrize(
    ("model_class", "options", "expected"),
    [
        (own_code.Regressor, {}, ["reference", "reference", 0.3]),
        (own_code.Pretrained, {}, ["reference", 0, 0.1]),
        (own_code.Pretrained, {"pretrained": False}, ["reference", "reference", 0.3]),
    ],
)
def test_trained_weights_get_gentler_lasting_noise(model_class, options, expected):
    arms = plan(TASK | {"model": model_class}, metric="mse", **options)
    paper, lasting = (arms[name][0].config["sdr"] for name in ("sdr", "sdr-sustained"))
    assert [paper["sigma_init"], lasting["sigma_init"], lasting["noise_ratio"]] == expected


def test_bits_add_an_arm_that_trains_for_them_unless_the_arms_are_named():
    made = make_plan({"config": "bn-comparison-cifar10", "bits": [4, 2], "group_size": 32})
    (arm,) = made.arms["rounding"]
    rule = arm.run.config["weight_noise"]["rule"]["init_args"]
    assert (list(rule["bits"]), rule["group_size"], rule["grid"]) == ([2, 4], 32, "signed")
    assert list(plan("quickstart", arms=["sdr"], bits=[4])) == ["none", "sdr"]


def test_the_advised_command_gives_the_arms_own_config():
    config = ["quickstart", {"model.hidden_sizes": [8]}, "--sdr.beta=0.2"]
    arms = ["sdr+dropout", "analog"]
    for (arm,) in make_plan({"config": config, "arms": arms, "bits": [3]}).arms.values():
        program, command, *arguments = shlex.split(usage(arm))
        assert (program, command) == ("lightning-sdr", "fit")
        assert resolve(arguments) == arm.run.config


def test_the_advised_rounding_trains_as_its_arm_but_is_evaluated_rounded():
    made = make_plan({"config": "bn-comparison-cifar10", "bits": [4, 2], "group_size": 32})
    (arm,) = made.arms["rounding"]
    advised = resolve(shlex.split(usage(arm))[2:])
    assert advised == arm.run.config
    assert advised["weight_noise"]["exclude"]
    assert advised["weight_noise"]["evaluate_rounded"]


def test_the_rounding_arm_also_trains_for_frozen_weights_since_they_are_scored_rounded():
    def partly_frozen():
        model = own_code.Regressor()
        model.network[0].requires_grad_(False)
        return model

    (run,) = plan(None, model=partly_frozen, metric="mse", arms=["rounding"], bits=[3])["rounding"]
    assert run.config["weight_noise"]["frozen"]


def test_the_rounding_arm_trains_the_same_layers_of_a_backbone_as_its_baseline():
    write_image_folder(Path())
    config = ["pretrained", {"data.root": ".", "model.weights": False, "model.frozen_share": 0.5}]
    made = make_plan({"config": config, "arms": ["rounding"], "bits": [3]})
    (control,), (arm,) = made.arms.values()
    assert arm.run.config["model"] == control.run.config["model"]
    noise = arm.run.config["weight_noise"]
    assert (noise["frozen"], noise["rule"]["init_args"]["grid"]) == (True, "signed")
    assert resolve(shlex.split(usage(arm))[2:]) == arm.run.config


@pytest.mark.parametrize("overlay", ["rounding", "analog"])
def test_an_overlay_for_hardware_leaves_the_model_as_it_is(overlay):
    write_image_folder(Path())
    config = ["pretrained", {"data.root": ".", "model.weights": False}]
    (control,), (run,) = plan(config, arms=[overlay]).values()
    assert run.config["model"] == control.config["model"]
    assert model(run)["frozen_share"] == 0  # A frozen layer could not make up for its noise.


def test_bits_are_scored_on_the_grid_that_the_users_own_rounding_trains_for():
    task = {"model": own_code.Regressor, "metric": "mse", "bits": [2]}
    old, new = (WeightNoiseCallback(Rounding(2, grid=grid)) for grid in ("torchao", "signed"))
    made = make_plan(task | {"trainer": {"callbacks": old}})
    assert (made.settings.rounding_grid, made.arms["rounding"][0].run.rounding_grids) == (
        "torchao",
        {"torchao"},
    )
    with pytest.raises(ValueError, match="new trains for the signed grid and old for torchao's"):
        make_plan(task | {"arms": {"old": old, "new": new}})


@pytest.mark.parametrize(
    "task", [{"config": TASK}, {"model": own_code.Regressor}, {"model": own_code.Pretrained}]
)
def test_sdr_for_a_users_model_is_the_callback_with_its_defaults(task):
    (arm,) = make_plan(task | {"metric": "mse", "arms": ["sdr"]}).arms["sdr"]
    assert "callbacks = [StochasticDeltaRule()]" in usage(arm)


class Percent(RelativeNoise):
    def __init__(self, ratio: float = 1.0):
        super().__init__(ratio / 100)


def test_a_configs_rule_is_advised_with_the_arguments_that_it_was_given():
    rule = {"class_path": Percent, "init_args": {"ratio": 5.0}}
    made = make_plan({"config": TASK, "metric": "mse", "arms": {"a": {"weight_noise.rule": rule}}})
    assert "[WeightNoiseCallback(rule=Percent(ratio=5.0))]" in usage(made.arms["a"][0])


def test_a_configs_own_noise_is_advised_once():
    config = [TASK, "--trainer.callbacks+=lightning_sdr.StochasticDeltaRule"]
    (arm,) = make_plan({"config": config, "metric": "mse", "arms": ["sdr"]}).arms["own-noise"]
    assert arm.changes == {"callbacks": ["StochasticDeltaRule()"]}
    assert usage(arm).splitlines()[1:] == [
        "callbacks = [StochasticDeltaRule()]  # Add these to your Trainer's."
    ]


def test_the_baseline_may_be_the_model_without_its_dropout():
    arms = plan(TASK, metric="mse", baseline="no-dropout", arms=["no-dropout+sdr"])
    assert [run.dropout_off for (run,) in arms.values()] == [False, True, True]


def test_arms_that_differ_in_where_an_object_goes_are_no_twins_and_arrays_stay_short():
    small, large = np.zeros(10**5, "float32"), np.zeros(10**5)
    arms = {"a": {"model.x": small, "model.y": large}, "b": {"model.y": small, "model.x": large}}
    made = make_plan({"model": lambda x=0, y=0: own_code.Regressor(), "arms": arms})
    assert made.twins == {}
    assert len(usage(made.arms["a"][0])) < 500


def test_sdr_takes_the_values_of_a_recipe_or_of_the_users_config():
    own = [TASK, "{overlays: {sdr: {sdr: {max_ratio: 0.7}}}}"]
    runs = [plan(config, arms=["sdr"])["sdr"][0] for config in ("densenet40-cifar10", own)]
    assert [run.callbacks[0].max_ratio for run in runs] == [None, 0.7]


@pytest.mark.parametrize("in_a_file", [True, False])
def test_names_stay_as_they_are_spelled(in_a_file):
    names = ["1e-2", "0.10", "010", "1_000", "1:30", "off", "on"]
    arms = ", ".join(f"{name}: []" for name in names)
    text = f"{{compare: {{name: 1e3, baseline: 0.10, arms: {{{arms}}}}}}}"
    Path("study.yaml").write_text(text)
    made = make_plan({"config": ["quickstart", "study.yaml" if in_a_file else text]})
    assert (made.settings.name, made.settings.baseline, list(made.arms)) == ("1e3", "0.10", names)


@pytest.mark.parametrize(
    ("devices", "gpus"), [("auto", [0, 1, 2, 3]), (2, [0, 1]), ([1, 3], [1, 3]), ([2], [2])]
)
def test_each_of_the_users_gpus_gets_a_process_and_the_batch_size_is_mentioned(
    devices, gpus, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    notes = []
    placement = place(Settings(), {"accelerator": "auto", "devices": devices}, notes)
    assert (placement.gpus, placement.jobs) == (gpus, len(gpus))
    assert any("accumulate_grad_batches" in note for note in notes) == (len(gpus) > 1)
    with pytest.raises(ValueError, match=r"trainer.devices: .*\[0, 1, 2, 3\]"):
        place(Settings(), {"accelerator": "gpu", "devices": [4]}, notes)
    with pytest.raises(ValueError, match="from 1 to 256"):
        place(Settings(), {"accelerator": "gpu", "devices": 10**12}, notes)


def test_an_arms_grid_multiplies_the_shared_one():
    arms = {"a": [{"grid": [{"model.momentum": 0.1}, {"model.momentum": 0.2}]}]}
    runs = plan("quickstart", arms=arms, grid={"model.learning_rate": [1, 2]})["a"]
    tried = [(model(run)["learning_rate"], model(run)["momentum"]) for run in runs]
    assert tried == [(1, 0.1), (1, 0.2), (2, 0.1), (2, 0.2)]


@pytest.mark.parametrize(
    "task",
    [
        {"config": TASK},
        {"config": {"model": LitMLP, "data": DigitsDataModule, "model.dropout": 0.5}},
        {"model": own_code.Regressor},
    ],
)
def test_the_baseline_is_the_model_as_written_and_only_one_arm_loses_its_dropout(task):
    made = make_plan(task | {"metric": "mse"})
    assert list(made.arms) == ["as is", "no-dropout", "evolutional-dropout", "sdr", "sdr-sustained"]
    assert [name for name, (arm,) in made.arms.items() if arm.run.dropout_off] == ["no-dropout"]


def test_a_model_without_dropout_gets_no_arm_that_is_about_dropout():
    assert list(plan(TASK | {"model.rate": 0}, metric="mse")) == ["as is", "sdr", "sdr-sustained"]


def test_a_users_model_keeps_its_own_rate_beside_a_dropout_overlay():
    config = [TASK, "{overlays: {dropout: {model: {init_args: {rate: 0.7}}}}}"]
    arms = plan(config, metric="mse", arms=["dropout"])
    assert [run.make_model().dropout.p for (run,) in arms.values()] == [0.5, 0.7]


@pytest.mark.parametrize(
    "asked", [{"arms": ["none", "sdr"]}, {"arms": ["sdr"], "baseline": "none"}]
)
def test_the_baseline_may_still_be_called_none(asked):
    assert list(plan(TASK, metric="mse", **asked)) == ["none", "sdr"]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ([], {}, "needs a config"),
        ("quickstart", {"arms": ["sdrr"]}, "did you mean 'sdr'"),
        ("quickstart", {"baseline": "control"}, "baseline must be one of 'none', 'dropout'"),
        ("quickstart", {"seeds": 0}, "seeds must be an integer from 1 to 1,000"),
        ("quickstart", {"seeds": range(10**12)}, "number of seeds must be"),
        ("quickstart", {"noise_draws": 101}, "noise_draws must be an integer from 1 to 100"),
        ("quickstart", {"jobs": 10**6}, "jobs must be an integer from 1 to 256"),
        ("quickstart", {"weight_noise": range(1, 99)}, "weight_noise takes at most 32"),
        ("quickstart", {"grid": {k: [1] * 99 for k in "abcdef"}}, "at most 1,000 are tried"),
        ("quickstart", {"seeds": 1000, "titrate": range(1, 9)}, "45,000 runs, and at most"),
        ("quickstart", {"group_size": 32}, "group_size needs bits"),
        ("quickstart", {"model": own_code.Regressor}, "not both"),
        (["quickstart", "{compare: {arms: {1e-2: [], 0.01: [sdr]}}}"], {}, "in quotes|duplicate"),
        (["quickstart", "{compare: {baseline: no}}"], {}, "baseline must be one of .*got 'no'"),
        (["quickstart", "{compare: {jobs: 2}}"], {}, "jobs cannot stand in a config"),
        (["quickstart", {"trainer.num_nodes": 2}], {}, "one device.*--slurm"),
        ("quickstart", {"seeds": [1, 1]}, "distinct seeds"),
        ("quickstart", {"seeds": 2, "tuning_seeds": 3}, "tuning_seeds must be .* from 1 to 2"),
        ("quickstart", {"bits": [9]}, "bits must be an integer from 2 to 8"),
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
    names = ["top5_accuracy", "MSE", "top1_error", "glossary", "neg_mse", "dice", "dice_loss"]
    assert [known_mode(name) for name in names] == ["max", "min", None, None, None, "max", "min"]
