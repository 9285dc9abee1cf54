"""The command as other processes run it: under DDP, under torchrun, and from a wheel."""

from pathlib import Path

import pytest
import torch

from tests.cli.commands import (
    OWN,
    REPOSITORY,
    TINY,
    assert_same_training,
    load,
    printed_rows,
    run_python,
)
from tests.helpers import free_port

pytestmark = pytest.mark.slow


def succeed(line, **environment):
    done = run_python(line, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_train_the_same_by_flags_and_by_torchrun():
    fit = (
        f"-m lightning_sdr fit {TINY} --config sdr --trainer.strategy ddp --trainer.devices 2 "
        f"--trainer.callbacks+={OWN}.SaveRankState"
    )
    torchrun = (
        "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "
        f"--master-port {free_port()}"
    )
    checkpoints = []
    for launcher in ("", torchrun):
        output = succeed(f"{launcher} {fit}", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        assert output.count("test/accuracy") == 1
        checkpoints.append(printed_rows(output)["checkpoint"])
        first, second = load("rank0.pt"), load("rank1.pt")
        torch.testing.assert_close(first["sigma"], second["sigma"], rtol=0, atol=0)
        assert not torch.equal(first["drawn"], second["drawn"])
    folders = sorted(path.name for path in Path("runs/quickstart-sdr").iterdir())
    assert folders == ["version_0", "version_1"]
    assert_same_training(*checkpoints)


def test_an_installed_wheel_runs_the_quickstart_outside_the_checkout():
    succeed(f"-m pip wheel --quiet --no-deps --wheel-dir dist '{REPOSITORY}'")
    (wheel,) = Path("dist").glob("*.whl")
    succeed(f"-m pip install --quiet --no-deps --no-index --target site {wheel}")
    site = Path("site").absolute()
    # A mark shows that the wheel's configs are read, and not an editable install's.
    with (site / "lightning_sdr/configs/quickstart.yaml").open("a") as recipe:
        recipe.write("seed_everything: 7\n")
    output = succeed("site/bin/lightning-sdr fit --config quickstart", PYTHONPATH=str(site))
    rows = printed_rows(output)
    assert "seed_everything: 7" in Path(rows["config"]).read_text()
    assert float(rows["test/accuracy"]) > 0.95
    assert (site / "lightning_sdr/py.typed").exists()
