"""Signals, closed pipes, full disks and second processes."""

import io
import os
import py_compile
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_sdr.cli.run_folders import locked
from tests.cli.commands import (
    OWN,
    QUIET,
    REPOSITORY,
    TINY,
    assert_same_training,
    load,
    refusal,
    rows_of,
    run,
    run_python,
)
from tests.helpers import free_port

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")

# 21 batches an epoch.
FIT = f"fit {TINY} --config sdr --trainer.callbacks+={OWN}.Signal"
RUN = Path("runs/quickstart-sdr/version_0")
LAST = RUN / "checkpoints/last.ckpt"
RESUME = f"fit --config {RUN}/config.yaml --ckpt_path {LAST}"


def signalled(line, name, moment):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIGNAL", name)
        patch.setenv("STOP_AT", moment)
        with pytest.raises(SystemExit) as stop:
            run(line)
    return stop.value.code


@pytest.mark.slow
def test_sigterm_anywhere_saves_fails_and_resumes_exactly(capsys):
    line, before = f"{FIT} --trainer.accumulate_grad_batches 4", signal.getsignal(signal.SIGTERM)
    for command, moment, steps in [
        (line, "0,1", 1),  # Inside the first window.
        (RESUME, "0,20", 6),  # On an epoch's last batch.
        (RESUME, "1,7", 8),
        (RESUME, "1,20", 12),
        (RESUME, "test", 12),
    ]:
        assert signalled(command, "SIGTERM", moment) == 143
        assert load(LAST)["global_step"] == steps
        assert "Resume with" in capsys.readouterr().err
    assert_same_training(LAST, rows_of(line, capsys)["checkpoint"])
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(
    ("name", "moment", "flags", "status"),
    [
        ("SIGTERM", "start", "", 143),
        ("SIGTERM", "0,3", "--trainer.enable_checkpointing false", 143),
        ("SIGINT", "start", "", 130),
        ("SIGINT", "1,3", "", 130),
    ],
)
def test_a_signal_ends_a_fit_with_its_status(name, moment, flags, status):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert signalled(f"{FIT} {flags}", name, moment) == status
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.slow
def test_sigterm_to_one_of_two_processes_saves_and_stops_both():
    done = run_python(
        f"-m lightning_sdr {FIT} --trainer.strategy ddp --trainer.devices 2",
        SIGNAL="SIGTERM",
        STOP_AT="0,3",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(free_port()),
    )
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    assert load(LAST)["global_step"] == 4


def test_a_full_disk_is_one_line_and_the_last_checkpoint_stays(capsys):
    import resource

    signalled(FIT, "SIGTERM", "0,3")
    before, limits = LAST.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        error = refusal(RESUME, capsys, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error == f"error: Cannot write {LAST.absolute()}: File too large."
    assert LAST.read_bytes() == before
    assert list(LAST.parent.iterdir()) == [LAST]


def test_a_run_holds_its_folder_against_a_second_resume(capsys, monkeypatch):
    signalled(FIT, "SIGTERM", "0,3")
    before = LAST.read_bytes()
    with locked(RUN):
        assert f"Another process is training in {RUN.absolute()}" in refusal(RESUME, capsys)
    assert LAST.read_bytes() == before

    def intrude(*_):
        with pytest.raises(ValueError, match="Another process"), locked(RUN):
            pass
        tried.append("end")

    tried, killed = [], LAST.with_name(".last.ckpt.0123.partial")
    killed.touch()
    monkeypatch.setattr(f"{OWN}.Signal.on_train_end", intrude)
    run(RESUME)
    assert tried == ["end"]
    assert not killed.exists()


@pytest.mark.parametrize(
    "saver", ["", "--trainer.callbacks.save_last true", "--trainer.callbacks.filename last"]
)
def test_the_final_weights_are_saved_beside_a_monitored_checkpoint(saver, capsys):
    rows = rows_of(
        f"fit --model {OWN}.Walker {QUIET} --trainer.max_epochs 6 "
        f"--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.monitor error {saver}",
        capsys,
    )
    weights = [load(rows[name])["state_dict"]["weight"] for name in ("best-error", "checkpoint")]
    assert torch.stack(weights).tolist() == [2, 6]


def test_help_survives_a_windows_code_page(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    with pytest.raises(SystemExit, match="0"):
        run("fit --help")
    assert b"--sdr.beta" in stream.buffer.getvalue()


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.slow
def test_a_reader_that_stops_early_gets_no_complaint(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "lightning_sdr", "configs"],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY), "PYTHONUNBUFFERED": unbuffered},
        stdout=writer,
        stderr=subprocess.PIPE,
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    "line",
    [
        *("--help", "--version", "configs"),
        *(f"{command} --help" for command in ("predict", "export", "compare", "plot")),
    ],
)
@pytest.mark.slow
def test_the_quick_commands_import_no_torch(line):
    done = run_python(f"-X importtime -m lightning_sdr {line}")
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert done.returncode == 0, done.stderr
    assert "lightning_sdr.cli" in imported
    assert not {"torch", "lightning", "omegaconf"} & imported


@pytest.mark.slow
def test_the_package_works_without_its_source_files():
    shutil.copytree(REPOSITORY / "lightning_sdr", "frozen/lightning_sdr")
    for source in Path("frozen").rglob("*.py"):
        py_compile.compile(source, source.with_suffix(".pyc"), doraise=True)
        source.unlink()
    code = (
        "import lightning_sdr as ours, lightning_sdr.recipes as recipes; "
        "print(ours.__file__, recipes.recipe_names.__name__, *ours.__all__)"
    )
    done = run_python(f"-c {shlex.quote(code)}", PYTHONPATH="frozen")
    file, loaded, *names = done.stdout.split()
    assert (Path(file).name, loaded) == ("__init__.pyc", "recipe_names"), done.stderr
    source = (REPOSITORY / "lightning_sdr/__init__.pyi").read_text(encoding="utf-8")
    assert names == sorted(
        set(re.findall(r"(\w+) as \1\b", source)) - {"data", "experiments", "models"}
    )
