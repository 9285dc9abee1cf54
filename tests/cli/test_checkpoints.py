import signal
from pathlib import Path

import pytest
import torch

from lightning_sdr.cli import checkpoints
from tests.cli.commands import OWN, QUIET, TINY, assert_same_training, load, run, run_python

# 21 batches an epoch.
NOISY = (
    f"{TINY} --config sdr --config evolutional-dropout --data.augment crop "
    f"--trainer.max_epochs 3 --trainer.callbacks+={OWN}.Interrupt"
)
EVERY_STEP = (
    "--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.every_n_train_steps 1 "
    "--trainer.callbacks.save_last true"
)
RUNS = Path("runs/quickstart-sdr-evolutional-dropout")


def last(version):
    return RUNS / f"version_{version}/checkpoints/last.ckpt"


def resume(version):
    return f"fit --config {RUNS}/version_{version}/config.yaml --ckpt_path {last(version)}"


def run_until(line, epoch, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOP_AT", f"{epoch},{batch}")
        with pytest.raises(SystemExit, match="1"):
            run(line)


def batches_done(path):
    return load(path)["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]["processed"]


def test_a_resume_goes_on_in_its_folder_and_ends_on_the_unbroken_weights(capsys):
    run(f"fit {NOISY}")
    run_until(f"fit {NOISY}", 1, 5)
    assert f"Resume with: lightning-sdr {resume(1)}" in capsys.readouterr().err
    run_until(resume(1), 2, 5)
    run(resume(1))
    assert_same_training(last(0), last(1))
    assert len(list(RUNS.iterdir())) == 2
    assert len(list(RUNS.glob("version_1/logs/*/metrics.csv"))) == 3


@pytest.mark.slow
def test_a_long_epoch_is_saved_at_the_ends_of_windows(monkeypatch):
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoints, "_STEPS_BETWEEN_CLOCK_READS", 1)
    line = f"fit {NOISY} --trainer.accumulate_grad_batches 4"
    run(line)
    run_until(line, 1, 10)
    assert batches_done(last(1)) == 8
    run(resume(1))
    assert_same_training(last(0), last(1))


@pytest.mark.slow
def test_a_users_model_checkpoint_saves_nothing_inside_a_window():
    line = f"fit {NOISY} {EVERY_STEP} --trainer.accumulate_grad_batches 4"
    run(line)
    run_until(line, 1, 9)
    run_until(resume(1), 1, 11)
    assert batches_done(last(1)) == 8
    run(resume(1))
    assert_same_training(last(0), last(1))


@pytest.mark.slow
def test_a_resume_with_a_changed_config_leaves_the_old_run_alone():
    run(f"fit {NOISY}")
    before = last(0).read_bytes()
    run(f"{resume(0)} --trainer.max_epochs 4")
    assert last(0).read_bytes() == before
    assert load(last(1))["global_step"] == 4 * 21


def test_resuming_a_finished_run_only_tests_it(capsys):
    run(f"fit {NOISY}")
    before = load(last(0))["state_dict"]
    score = next(line for line in capsys.readouterr().out.splitlines() if "test/loss" in line)
    run(resume(0))
    assert score.split()[-1] in capsys.readouterr().out
    torch.testing.assert_close(load(last(0))["state_dict"], before, rtol=0, atol=0)


def test_checkpoints_that_cannot_be_used_are_refused_by_name(capsys):
    run(f"fit {NOISY} --trainer.max_epochs 1")
    whole = last(0).read_bytes()
    Path("cut.ckpt").write_bytes(whole[: len(whole) // 2])
    Path("empty.ckpt").touch()
    torch.save({"state_dict": load(last(0))["state_dict"]}, "weights.ckpt")
    torch.save({"state_dict": {}, "where": Path()}, "pickled.ckpt")
    for line, message in [
        (f"fit {TINY} --ckpt_path {last(0)}", "holds the sigma of StochasticDeltaRule"),
        (f"{resume(0)} --sdr.name other", "holds the sigma of StochasticDeltaRule"),
        (f"fit {TINY} --ckpt_path cut.ckpt", "cut.ckpt is not a Lightning checkpoint"),
        (f"fit {TINY} --ckpt_path empty.ckpt", "empty.ckpt is not a Lightning checkpoint"),
        (f"fit {TINY} --ckpt_path weights.ckpt", "weights.ckpt holds weights only"),
        (f"test {TINY} --ckpt_path pickled.ckpt", "unsafe to load"),
        (f"test --config quickstart {QUIET} --ckpt_path {last(0)}", "does not fit"),
    ]:
        capsys.readouterr()
        with pytest.raises(SystemExit, match="2"):
            run(line)
        (error,) = capsys.readouterr().err.splitlines()
        assert message in error
    assert last(0).read_bytes() == whole


@pytest.mark.slow
def test_a_run_killed_with_sigkill_resumes_to_the_unbroken_weights():
    line = f"fit {NOISY} --trainer.callbacks.kill true {EVERY_STEP}"
    run(line)
    killed = run_python(f"-m lightning_sdr {line}", STOP_AT="1,7")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert batches_done(last(1)) == 7
    run(resume(1))
    assert_same_training(last(0), last(1))
