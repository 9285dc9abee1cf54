"""Running the command line, in this process or another, and reading what it leaves."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from lightning_sdr.cli import main

REPOSITORY = Path(__file__).parents[2]
OWN = "tests.cli.own_code"
QUIET = (
    "--trainer.accelerator cpu --trainer.enable_progress_bar false "
    "--trainer.enable_model_summary false"
)
TINY = f"--config quickstart {QUIET} --trainer.max_epochs 2 --model.hidden_sizes [16]"
OWN_MODEL = (
    f"--model {OWN}.Regressor --model.width 4 --data {OWN}.Lines {QUIET} --trainer.max_epochs 2"
)


def run(line):
    main(shlex.split(line))


def run_python(line, **environment):
    variables = {"PYTHONPATH": str(REPOSITORY), **environment}
    return subprocess.run(
        [sys.executable, *shlex.split(line)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )


def printed_rows(output):
    return dict(re.findall(r"^(\S+)  +(\S.*)$", output, re.MULTILINE))


def load(path):
    return torch.load(path, weights_only=True)


def assert_same_training(first, second):
    """Both checkpoints hold the same weights and sigma, bit for bit."""
    first, second = load(first), load(second)
    assert first["global_step"] == second["global_step"]
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    sigmas = [c["callbacks"]["StochasticDeltaRule"]["sigma"] for c in (first, second)]
    assert sigmas[0]
    torch.testing.assert_close(*sigmas, rtol=0, atol=0)
