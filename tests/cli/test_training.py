import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_sdr.data import DigitsDataModule
from lightning_sdr.models import LitMLP
from tests.cli.commands import (
    OWN_MODEL,
    QUIET,
    TINY,
    assert_same_training,
    load,
    printed_rows,
    refusal,
    run,
)
from tests.cli.own_code import Lines, Regressor


def fit(line, capsys):
    run(f"fit {line}")
    return printed_rows(capsys.readouterr().out)


@pytest.mark.parametrize("overlay", ["", "--config sdr"])
@pytest.mark.slow
def test_the_quickstart_passes_95_percent_with_a_progress_bar(overlay, capsys):
    run(f"fit --config quickstart {overlay} --trainer.accelerator cpu")
    output = capsys.readouterr().out
    assert "Epoch 19" in output
    assert float(printed_rows(output)["test/accuracy"]) > 0.95


def test_the_checkpoint_gives_the_printed_metrics_under_every_command(capsys):
    rows = fit(f"{TINY} --config sdr", capsys)
    saved = f"--config {rows['config']} --ckpt_path {rows['checkpoint']}"
    for command, metric in [("validate", "val/loss"), ("test", "test/loss")]:
        run(f"{command} {saved}")
        assert printed_rows(capsys.readouterr().out)[metric] == rows[metric]

    run(f"predict {saved}")
    predictions = load(printed_rows(capsys.readouterr().out)["predictions"])
    data = DigitsDataModule()
    data.setup("test")
    images, labels = map(torch.cat, zip(*data.test_dataloader(), strict=True))
    model = LitMLP.load_from_checkpoint(rows["checkpoint"], map_location="cpu").eval()
    torch.testing.assert_close(predictions, model(images).softmax(dim=1))
    accuracy = (predictions.argmax(dim=1) == labels).float().mean().item()
    assert float(rows["test/accuracy"]) == pytest.approx(accuracy, abs=1e-4)


def test_a_saved_config_replays_its_run_in_a_new_folder(capsys):
    first = fit(f"{TINY} --config sdr --config evolutional-dropout --seed_everything 3", capsys)
    before = Path(first["checkpoint"]).read_bytes()
    second = fit(f"--config {first['config']}", capsys)
    assert second["config"] == "runs/quickstart-sdr-evolutional-dropout/version_1/config.yaml"
    assert Path(first["checkpoint"]).read_bytes() == before
    assert_same_training(first["checkpoint"], second["checkpoint"])


def test_plot_draws_a_run_again_but_not_over_a_users_page(capsys):
    command = fit(f"{TINY} --config sdr", capsys)["curves"]
    run(command.removeprefix("lightning-sdr "))
    (page,) = Path("runs/quickstart-sdr/version_0").glob("*.html")
    page.write_bytes(page.read_bytes() + b"stale")
    run(command.removeprefix("lightning-sdr "))
    assert not page.read_bytes().endswith(b"stale")
    Path("index.html").write_text("<title>My own page</title>")
    assert "index.html exists" in refusal(f"plot {page.parent} --output index.html", capsys)
    assert Path("index.html").read_text() == "<title>My own page</title>"


def test_print_config_writes_nothing_and_reads_back_the_same(capsys):
    run("fit --config quickstart --config sdr --sdr.beta 0.2 --print_config")
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["sdr"]["beta"] == 0.2
    assert not list(Path().iterdir())
    Path("mine.yaml").write_text(printed)
    run("fit --config mine.yaml --print_config")
    assert capsys.readouterr().out == printed


def test_print_config_needs_no_data(capsys):
    run("fit --config densenet121-imagenet --print_config")
    assert yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]["root"] == "???"
    run("fit --config densenet121-imagenet --data.root elsewhere --print_config")
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["num_classes"] == 1000


def test_scoring_without_a_checkpoint_says_so(capsys):
    run(f"test {TINY}")
    assert "no weights are loaded" in capsys.readouterr().err


def test_a_run_with_no_validation_logger_or_checkpoint(capsys):
    off = "--data.val_fraction 0 --trainer.logger false --trainer.enable_checkpointing false"
    rows = fit(f"{TINY} {off} --trainer.default_root_dir out", capsys)
    assert "test/accuracy" in rows
    assert "val/accuracy" not in rows
    files = {path.name for path in Path("out").rglob("*") if path.is_file()}
    assert files == {"config.yaml", "history.json"}


@pytest.mark.parametrize(
    "flags",
    ["--trainer.fast_dev_run true", "--trainer.barebones true --trainer.log_every_n_steps 0"],
)
@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_lightnings_debugging_modes_save_no_checkpoint(flags, capsys):
    assert fit(f"{TINY} {flags}", capsys)["checkpoint"] == "none saved"


def test_a_users_classes_are_found_in_the_working_directory(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_project.py").write_text(Path(sys.modules[Lines.__module__].__file__).read_text())
    line = OWN_MODEL.replace(Lines.__module__, "my_project")
    rows = fit(f"{line} --config sdr --config evolutional-dropout", capsys)
    assert "mse" in rows
    # `load` is weights-only, although the module saves a Path among its hyperparameters.
    states = load(rows["checkpoint"])["callbacks"]
    assert set(states["StochasticDeltaRule"]["sigma"]) == set(
        load(rows["checkpoint"])["state_dict"]
    )
    assert "EvolutionalDropoutCallback" in states


# Lightning's own calls into jsonargparse.
@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_the_callbacks_work_in_a_users_own_lightning_cli(monkeypatch):
    flags = """fit --seed_everything 0 --model.width 4 --trainer.max_epochs 1
        --trainer.accelerator cpu
        --trainer.logger false --trainer.enable_progress_bar false
        --trainer.callbacks+=lightning_sdr.StochasticDeltaRule --trainer.callbacks.beta 0
        --trainer.callbacks.zeta 1 --trainer.callbacks.early_layer_factor 1
        --trainer.callbacks.sigma_init 0.125
        --trainer.callbacks+=lightning_sdr.EvolutionalDropoutCallback --trainer.callbacks.p 0.4"""
    monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
    rule, dropout = LightningCLI(Regressor, Lines).trainer.callbacks[:2]
    assert {value for sigma in rule.sigma.values() for value in sigma.flatten().tolist()} == {0.125}
    assert list(dropout.probabilities) == ["net.1"]


@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_our_models_show_and_save_the_shared_arguments_in_a_users_own_lightning_cli(monkeypatch):
    flags = f"""fit --seed_everything 0 --model lightning_sdr.models.LitMLP --model.momentum 0.5
        --data.train_size 8 --trainer.max_epochs 1 --trainer.logger false {QUIET}"""
    monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
    path = LightningCLI(None, DigitsDataModule).trainer.checkpoint_callback.best_model_path
    model = LitMLP.load_from_checkpoint(path)
    assert (model.momentum, model.learning_rate, model.weight_decay) == (0.5, 0.05, 1e-4)
