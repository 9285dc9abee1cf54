"""`compare` and `fit` on a project that has a LightningCLI and a config of its own."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_sdr.cli import main
from lightning_sdr.experiments.plan.planning import make_plan
from lightning_sdr.experiments.report import page
from tests.experiments import own_code

CLASSES = [f"--model={own_code.__name__}.Regressor", "--data", f"{own_code.__name__}.Sums"]
SETTINGS = {"trainer": {"max_epochs": 2}, "model": {"rate": 0.4}, "data": {"jitter": 0.2}}
BRIEFLY = ["--metric", "mse", "--seeds", "1"]


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setattr(page, "comparison_page", lambda results: "")
    Path("base.yaml").write_text(yaml.safe_dump(SETTINGS))
    own_code.EVENTS.clear()


def happened(kind):
    return [event[1:] for event in own_code.EVENTS if event[0] == kind]


def printed(capsys, *arguments):
    main([*arguments, "--print_config"])
    return capsys.readouterr().out


def assert_has_the_settings(config):
    assert config["trainer"]["max_epochs"] == 2
    assert config["model"]["init_args"]["rate"] == 0.4
    assert config["data"]["init_args"]["jitter"] == 0.2


@pytest.mark.parametrize("command", ["fit", "compare"])
@pytest.mark.parametrize(
    "arguments",
    [
        ["--config", "base.yaml", *CLASSES],
        [*CLASSES, "--config", "base.yaml"],
        [CLASSES[0], "-c", "base.yaml", *CLASSES[1:]],
        ["--config", json.dumps({"fit": SETTINGS, "test": {"verbose": False}}), *CLASSES],
        ["--model.rate=0.4", "--data.jitter=0.2", "--trainer.max_epochs=2", *CLASSES],
    ],
)
def test_the_settings_and_the_classes_come_in_any_order(command, arguments, capsys):
    assert_has_the_settings(yaml.safe_load(printed(capsys, command, *arguments)))
    assert [path.name for path in Path().iterdir()] == ["base.yaml"]


def test_the_config_that_lightning_cli_prints_is_compared_as_it_is(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    with pytest.raises(SystemExit):
        LightningCLI(
            own_code.Regressor, own_code.Sums, args=["fit", "-c", "base.yaml", "--print_config"]
        )
    Path("saved.yaml").write_text(capsys.readouterr().out)
    main(["compare", "--config", "saved.yaml", *CLASSES, *BRIEFLY, "--arms", "sdr"])
    assert [module.dropout.p for module, _ in happened("fit")] == [0.4, 0.4]
    assert_has_the_settings(
        json.loads(Path("comparisons/saved-1/results.json").read_text())["config"]
    )


def test_an_argument_that_a_link_would_have_set_is_named():
    plan = make_plan({"config": ["base.yaml", *CLASSES, "--model.lr=0.05"], "metric": "mse"})
    (note,) = plan.notes
    assert "defaults: model.batch_norm=False, data.notes=None, data.workers=0. " in note


def test_a_misspelt_file_gets_its_neighbours_name(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "--config", "bse.yaml", *CLASSES])
    assert "did you mean 'base.yaml'?" in capsys.readouterr().err


@pytest.mark.parametrize("split", [lambda text: [text], str.split])
def test_arms_can_be_a_mapping(split):
    arms = split("{paper: [sdr], slow: [{model.lr: 1e-3}]}")
    main(["compare", "-c", "base.yaml", *CLASSES, *BRIEFLY, "--arms", *arms])
    results = json.loads(Path("comparisons/base-1/results.json").read_text())
    assert (results["baseline"], results["arms"][1]["changes"]) == ("paper", {"model.lr": 0.001})


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (["--config=base.yaml", *CLASSES, "--sdr.beta=0.2"], {"metric": "mse", "seeds": 3}),
        (["--config=quickstart", "--model.dropout=0.3"], {"bits": 3}),
        (["--config=dropout-figure3-mnist"], {}),
    ],
)
def test_the_printed_config_states_the_same_comparison(config, options, capsys):
    flags = [f"--{name}={value}" for name, value in options.items()]
    Path("printed.yaml").write_text(printed(capsys, "compare", *config, *flags))
    asked, read = make_plan({"config": config, **options}), make_plan({"config": "printed.yaml"})
    assert read.settings == asked.settings
    for name, tried in asked.arms.items():
        assert [arm.run.config for arm in read.arms[name]] == [arm.run.config for arm in tried]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_the_command_that_an_interruption_prints_goes_on_where_it_stopped(capsys):
    slices = f"--trainer.callbacks+={own_code.__name__}.Slices"
    options = [*BRIEFLY, "--output", "my results", "--arms", "sdr"]
    command = ["lightning-sdr", "compare", "-c", "base.yaml", *CLASSES, slices, *options]
    for _ in range(2):
        Path("time-is-up").touch()
        with pytest.raises(SystemExit, match="143"):
            main(command[1:])
        said = capsys.readouterr().err
        command = shlex.split(said.partition("To go on, run: ")[2].splitlines()[0])
        assert (command[-2:], command.count("--resume")) == (["--resume", "my results/base-1"], 1)
    main(
        ["compare", "--resume", "my results/base-1", "--model.rate=0.4"]
    )  # The folder remembers the rest.
    assert [epoch for _, epoch in happened("epoch")] == [0, 1, 1, 1, 0, 1]
    assert [path.name for path in Path("my results").iterdir()] == ["base-1"]
