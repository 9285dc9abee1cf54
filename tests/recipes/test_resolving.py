import json
import random
import shlex
from functools import cache
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lightning_sdr import recipes
from lightning_sdr._errors import RefusalError
from lightning_sdr.recipes import describe, parser
from tests.cli.commands import OWN, OWN_MODEL, REPOSITORY
from tests.data.stand_ins import write_image_folder


def resolve(line):
    return recipes.resolve(shlex.split(line))


def cadence(line):
    settings = resolve(line)["sdr"]
    return settings["updates_per_epoch"], settings["every_n_steps"]


def test_an_overlay_takes_its_recipes_values_and_a_later_flag_wins():
    line = "--config densenet40-cifar100 --config sdr-reference"
    assert resolve(line)["sdr"]["beta"] == 0.2
    assert resolve(f"{line} --sdr.beta 0.3")["sdr"] == resolve(line)["sdr"] | {"beta": 0.3}


def test_a_cadence_clears_the_other_one():
    line = "--config densenet40-cifar10 --config sdr"
    assert cadence(line) == (None, 1)
    assert cadence(f"{line} --sdr.updates_per_epoch 4") == (4, None)
    assert cadence(f"{line} --config sdr-reference") == (2, None)
    assert cadence("--config quickstart --config sdr --sdr.every_n_steps=5") == (None, 5)


def test_null_switches_a_method_off_and_forgets_its_settings():
    line = "--config quickstart --config sdr-sustained --sdr null"
    assert resolve(line) == resolve("--config quickstart")
    assert resolve(f"{line} --sdr.beta 0.2")["sdr"]["noise_ratio"] is None


def test_the_last_of_any_mix_of_files_and_flags_wins():
    generator = random.Random(0)
    places = {
        "trainer.max_epochs": "trainer: {{max_epochs: {}}}",
        "sdr.start_step": "sdr: {{start_step: {}}}",
        "data.batch_size": "data: {{init_args: {{batch_size: {}}}}}",
    }
    for _ in range(5):
        line, expected = "--config quickstart", {}
        for value, key in enumerate(generator.choices(list(places), k=7), start=1):
            Path(f"{value}.yaml").write_text(places[key].format(value))
            spellings = [f"--{key} {value}", f"--{key}={value}", f"-c {value}.yaml"]
            line += " " + generator.choice(spellings)
            expected[key] = value
        config = resolve(line)
        for key, value in expected.items():
            section, name = key.split(".")
            assert config[section].get("init_args", config[section])[name] == value, line


def test_interpolations_see_later_files_and_flags(monkeypatch):
    monkeypatch.setenv("DATA_HOME", "elsewhere")
    Path("mine.yaml").write_text(
        "sdr:\n  beta: ${model.init_args.learning_rate}\n"
        "data:\n  init_args:\n    root: ${oc.env:DATA_HOME}/digits\n"
    )
    config = resolve("--config quickstart --config mine.yaml --model.learning_rate 0.125")
    assert config["sdr"]["beta"] == 0.125
    assert config["data"]["init_args"]["root"] == "elsewhere/digits"
    assert json.loads(json.dumps(config)) == config


def test_an_image_folder_sizes_the_model_and_keeps_the_recipes_preprocessing():
    write_image_folder(Path("pets"), classes=("cat", "dog", "eel"))
    config = resolve(
        "--config bn-comparison-cifar10 --config image-folder --data.root pets "
        "--data.in_channels 1 --data.image_size 16"
    )
    model = config["model"]["init_args"]
    assert (model["num_classes"], model["in_channels"], model["image_size"]) == (3, 1, 16)
    assert config["data"]["init_args"]["normalization"] == "mean_image"


def test_packaged_configs_mean_the_same_by_path():
    by_path = [f"--config {REPOSITORY}/configs/{n}.yaml" for n in ("densenet40-cifar10", "sdr")]
    assert resolve(" ".join(by_path)) == resolve("--config densenet40-cifar10 --config sdr")


def test_a_users_recipe_gives_overlays_its_own_values_and_adds_new_ones():
    Path("mine.yaml").write_text(
        f"model: {{class_path: {OWN}.Regressor, init_args: {{width: 4, rate: 0}}}}\n"
        "overlays:\n"
        "  dropout: {model: {init_args: {rate: 0.3}}}\n"
        "  wide: {model: {init_args: {width: 64}}}\n"
        "compare: {metric: mse}\n"
    )
    args = ["--config", "mine.yaml", "--config", "dropout", "--config", "wide", "--config", "sdr"]
    config = recipes.resolve(args)
    assert config["model"]["init_args"]["rate"] == 0.3
    assert config["model"]["init_args"]["width"] == 64
    assert config["sdr"]["sigma_init"] == "reference"
    assert "compare" not in config
    assert describe(args).compare == {"metric": "mse"}
    assert describe(args).name == "mine-dropout-wide-sdr"


def test_generic_overlays_leave_a_users_model_alone():
    plain = resolve(OWN_MODEL)
    for name, key in [("sdr", "sdr"), ("evolutional-dropout", "evolutional_dropout")]:
        config = resolve(f"{OWN_MODEL} --config {name}")
        assert config[key] is not None
        assert config | {key: None} == plain


def test_a_methods_flags_are_refused_where_its_overlay_is():
    with pytest.raises(RefusalError, match="does not suit logistic-rcv1"):
        resolve("--config logistic-rcv1 --sdr.beta 0.1")


def test_an_overlay_before_a_users_recipe_is_an_error():
    Path("mine.yaml").write_text(f"model: {{class_path: {OWN}.Regressor}}")
    with pytest.raises(RefusalError, match=r"sdr must come after its recipe, mine\.yaml"):
        resolve("--config sdr --config mine.yaml")


def test_one_batch_stays_apart_from_all_batches_in_any_order_of_lightnings_hints(monkeypatch):
    """`typing` hands Lightning this order if another library wrote it first."""
    for name in ("limit_train_batches", "limit_val_batches"):
        monkeypatch.setitem(Trainer.__init__.__annotations__, name, float | int | None)
    monkeypatch.setattr(parser, "_parser", cache(parser._parser.__wrapped__))
    flags = "--trainer.limit_train_batches 1 --trainer.limit_val_batches 1.0"
    trainer = recipes.build(resolve(f"--config quickstart {flags}"), logger=False).trainer
    assert (repr(trainer.limit_train_batches), repr(trainer.limit_val_batches)) == ("1", "1.0")
