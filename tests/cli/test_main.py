import sys
from pathlib import Path

import pytest
import torch

from lightning_sdr.data import limits
from lightning_sdr.models import LitMLP
from lightning_sdr.recipes import overlay_names, recipe_names
from tests.cli.commands import OWN, OWN_MODEL, TINY, refusal, run

Q = f"fit {TINY}"

BAD_INPUT = [
    ("fitt", "did you mean 'fit'?"),
    ("fit", "No model was given"),
    ("fit quickstart", "did you mean --config quickstart?"),
    ("fit --config", "--config needs"),
    ("fit --config quikstart", "did you mean 'quickstart'?"),
    ("fit --config missing.yaml", "neither a packaged config nor a file"),
    ("fit --config .", "Cannot read the config"),
    ("fit --config sdr --config quickstart", "sdr must come after its recipe"),
    ("fit --config dropout --config quickstart", "dropout must come after its recipe"),
    ("fit --config quickstart --config parity", "both recipes"),
    (f"{Q} --config uniform-dropout", "does not suit quickstart"),
    (f"{Q} --model.dropout 1.5", "dropout must be a number in [0, 1], got 1.5."),
    (f"{Q} --config evolutional-dropout --evolutional_dropout.p -0.1", "p must be a number in"),
    (f"{Q} --evolutional_dropout.sampler bernoulli", "would do nothing"),
    (f"{Q} --config sdr --sdr.zeta 0", "zeta must be a number in (0, 1]"),
    (f"{Q} --config sdr --sdr.beta -1", "beta must be a finite number"),
    (f"{Q} --config sdr --sdr.beta .nan", "beta must be a finite number"),
    (f"{Q} --config sdr --sdr.beta nan", "sdr.beta: expected a number"),
    (f"{Q} --sdr.every_n_steps 1 --sdr.updates_per_epoch 2", "every_n_steps"),
    (f"{Q} --config sdr --sdr.include 'head.*'", "'head.*' matches no"),
    (f"{Q} --sdr", "did you mean --config sdr?"),
    ("fit --config densenet40-cifar10 --model.depth 41", "depth must be"),
    ("fit --config densenet40-cifar10 --model.depth 100000", "depth must be an integer from 1 to"),
    ("fit --config densenet40-cifar10 --model.growth_rate 9000", "lower depth or growth_rate"),
    ("fit --config convnet-cifar10 --data.image_size 4096", "lower image_size"),
    (f"{Q} --data.image_size 100000", "image_size must be an integer from 1 to 4,096"),
    (f"{Q} --model.hidden_sizes [60000,60000]", "lower hidden_sizes or image_size"),
    (f"{Q} --model.hidden_sizes [100000]", "each of hidden_sizes must be an integer from"),
    (f"{Q} --model.hidden_sizes {'[' * 999}", "--model.hidden_sizes has nesting beyond"),
    (f"{Q} --data.batch_size {10**30}", "batch_size must be an integer from 1 to"),
    (
        f"{Q} --config '{{weight_noise: {{rule: {{init_args: {{bits: 3}}}}}}}}'",
        "weight_noise.rule needs a class",
    ),
    ("predict", "predict needs a run"),
    (f"{Q} --trainer.devices 100000", "trainer.devices must be"),
    ("fit --config parity --model.hidden_units 1000000000", "hidden_units must be"),
    (f"{Q} --config image-folder", "add --data.root"),
    (f"{Q} --config image-folder --data.root nowhere", "nowhere is not a folder"),
    (f"{Q} --model.dropot 0.1", "has no argument 'dropot'; did you mean 'dropout'?"),
    (f"{Q} --trainer.max_epoch 1", "did you mean 'trainer.max_epochs'?"),
    (f"{Q} --config '{{trainer: {{max_epoch: 1}}}}'", "did you mean 'trainer.max_epochs'?"),
    (f"{Q} --trainer.max_epochs many", "max_epochs: expected an integer, or null, got 'many'."),
    (f"{Q} --sdr.beta 0,1", "sdr.beta: expected a number, got '0,1'."),
    (f"{Q} --data.normalization z", "data.normalization: expected one of 'standard'"),
    (f"{Q} --model.dropout", "--model.dropout needs a value"),
    (f"{Q} --model.dropout '${{nope}}'", "Cannot resolve model.dropout"),
    (f"{Q} --model.num_classes 7", "the data's is 10"),
    (f"{Q} --seed_everything -1", "seed_everything must be"),
    (f"{Q} --trainer.accumulate_grad_batches 0", "must be an integer of at least 1"),
    (f"{Q} --trainer.check_val_every_n_epoch 0", "check_val_every_n_epoch must be"),
    (f"{Q} --trainer.val_check_interval 1000", "`val_check_interval` (1000) must be"),
    (f"{Q} --trainer.limit_train_batches 0.0001", "increase the `limit_train_batches`"),
    (f"{Q} --optimizer Adam --optimizer.lr -1", "optimizer: Invalid learning rate"),
    (f"{Q} --print_config=comments", "takes no value"),
    (f"{Q} --trainer.strategy nope", "invalid strategy name"),
    (f"{Q} --trainer.callbacks+=Nope", "must be a class path"),
    (f"{Q} --trainer.callbacks+=ModelCheckpoint --trainer.callbacks.mode up", "`mode` can be"),
    (f"{Q} --ckpt_path gone.ckpt", "gone.ckpt does not exist"),
    (f"validate {TINY} --data.val_fraction 0 --ckpt_path gone.ckpt", "does not exist"),
    ("fit --model nope.Net", "No module named 'nope'"),
    ("fit --model torch.nn.Linear", "subclass of LightningModule"),
    (f"fit --model {OWN}.Regressor", "add --model.width"),
    (f"fit --model {OWN}.Regressor --model.width 2", "no training data"),
    (f"fit {OWN_MODEL} --config dropout", "under `overlays: {dropout: ...}`"),
    (f"fit {OWN_MODEL} --config fast", "under `overlays: {fast: ...}`"),
    (f"{Q} --model.hidden_sizes wide", "model.hidden_sizes: expected a list such as [1, 2]"),
    (f"{Q} --model lightning_sdr.models.LitMPL", "did you mean 'LitMLP'?"),
    (f"{Q} --trainer.callbacks+=EarlyStopping", "add --trainer.callbacks.monitor"),
    (f"{Q} --optimizer Adam --optimizer.rate 1", "Adam has no argument 'rate'"),
    (f"{Q} --config '{{data: {{init_args: {{size: 3}}}}}}'", "DigitsDataModule has no argument"),
    (f"{Q} --trainer.callbacks+=EarlyStoping", "did you mean 'EarlyStopping'?"),
    (f"{Q} --config '{{trainr: {{max_epochs: 1}}}}'", "trainr.max_epochs is not an option"),
    (f"{Q} --trainer.logger '[{{class_path: torch.nn.ReLU}}]'", "a subclass of Logger"),
    ("fit --config '{model: {width: 2}}'", "add --model package.Class"),
    (
        f"fit --model {OWN}.Regressor --model.width 2 --config '{{data: {{size: 2}}}}'",
        "add --data package.Class",
    ),
    (f"{Q} --start_from gone", "--start_from gone is neither"),
    (f"test {OWN_MODEL}", "nothing to test"),
]


@pytest.mark.parametrize(("line", "message"), BAD_INPUT, ids=[m for _, m in BAD_INPUT])
def test_bad_input_gets_one_line_and_leaves_no_run(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        run(line)
    assert stop.value.code == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("error: ")
    assert message in error
    assert not list(Path().glob("runs/*/*"))


def test_early_stopping_on_a_metric_that_is_not_logged_is_one_line(capsys):
    stopper = "--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor val_loss"
    assert "`val/loss`" in refusal(f"{Q} {stopper}", capsys)


def test_a_model_too_large_for_memory_is_one_line_and_leaves_no_run(capsys, monkeypatch):
    monkeypatch.setattr(limits, "_memory_size", lambda: 2**20)
    assert "lower hidden_sizes" in refusal(f"{Q} --model.hidden_sizes [4000]", capsys)
    assert "Training this model needs" in refusal(f"{Q} --model.hidden_sizes [2000]", capsys)
    monkeypatch.setattr(LitMLP, "forward", lambda *_: torch.empty(2**55))
    assert "Out of memory" in refusal(Q, capsys)
    assert not list(Path().glob("runs/*/*"))


@pytest.mark.parametrize("where", ["init", "step"])
def test_a_bug_in_a_users_class_keeps_its_traceback(where):
    with pytest.raises(ValueError, match=r"^a bug of the user's$") as raised:
        run(f"fit {OWN_MODEL} --model.bug {where}")
    assert raised.traceback[-1].path.name == "own_code.py"


@pytest.mark.parametrize(
    ("source", "kind"),
    [("import not_installed", ImportError), ("def f(:", SyntaxError), ("(1).up", AttributeError)],
)
@pytest.mark.parametrize(
    "flags",
    [
        "--model broken_module.Net",
        "--trainer.logger '[{class_path: broken_module.Log}]'",
        "--trainer.strategy DDPStrategy --trainer.strategy.checkpoint_io broken_module.Io",
    ],
)
def test_a_users_module_that_fails_to_import_keeps_its_traceback(source, kind, flags, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("broken_module.py").write_text(source)
    with pytest.raises(kind):
        run(f"fit {flags}")


def test_configs_lists_every_name_with_a_description(capsys):
    run("configs")
    lines = capsys.readouterr().out.splitlines()
    rows = dict(line.split(maxsplit=1) for line in lines if line.startswith("  "))
    assert list(rows) == recipe_names() + overlay_names()
    assert all(text.endswith(".") for text in rows.values())


def test_help_names_the_commands_and_the_options(capsys):
    run("--help")
    assert "compare" in capsys.readouterr().out
    with pytest.raises(SystemExit) as stop:
        run("fit --help")
    assert stop.value.code == 0
    assert "--sdr.beta" in capsys.readouterr().out
