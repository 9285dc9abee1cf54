"""Running the command line, in this process or another, and reading what it leaves."""

import csv
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_sdr.cli import main

REPOSITORY = Path(__file__).parents[2]
OWN = "tests.cli.own_code"
QUIET = (
    "--trainer.accelerator cpu --trainer.enable_progress_bar false "
    "--trainer.enable_model_summary false"
)
TINY = f"--config quickstart {QUIET} --trainer.max_epochs 2 --model.hidden_sizes [16]"
PHOTOS = (
    f"{TINY} --config image-folder --data.root photos --data.image_size 8 --data.batch_size 8 "
    "--trainer.max_epochs 4"
)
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


def refusal(line, capsys, status=2):
    """Return the one error line with which the command ends."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(line)
    assert stop.value.code == status
    (error,) = [text for text in capsys.readouterr().err.splitlines() if text.startswith("error: ")]
    return error


def rows_of(line, capsys):
    capsys.readouterr()
    run(line)
    return printed_rows(capsys.readouterr().out)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def write_photos(root="photos", splits=("train", "test"), classes=("cat", "dog"), dtype=np.uint8):
    """Write grey 8×8 images in which the place of a bright band tells the class."""
    for split in splits:
        random = np.random.default_rng(len(split))
        for place, name in enumerate(classes):
            folder = Path(root, split, name)
            folder.mkdir(parents=True)
            for number in range(20):
                pixels = random.integers(10, 40, (8, 8))
                pixels[:, 3 * place : 3 * place + 2] += 200
                Image.fromarray(pixels.astype(dtype)).save(folder / f"{number}.png")
