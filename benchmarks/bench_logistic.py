"""Sparse logistic regression: examples a second, cost against the width, and peak memory.

The rows are random, with news20.binary's 455 non-zeros each: the most of the paper's three sets.
Their columns are spread evenly, which is the worst case for the cache. It always runs on the CPU.
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer

from benchmarks.harness import Row, interleave, ratio
from lightning_sdr.data import LibSVMDataModule
from lightning_sdr.models import LitLogisticRegression

NARROW, WIDE = 20_000, 1_355_191
NON_ZEROS = 455
TIMED_ROWS, NEWS20_ROWS = 4_000, 19_996
_PRINT_PEAK_OF_COMMAND = """
import resource, subprocess, sys
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
if done.returncode:
    sys.exit(done.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
DROPOUTS = {
    "no": {},
    **{
        kind: {"dropout": 0.5, "dropout_kind": kind}
        for kind in ("standard", "uniform", "data-dependent")
    },
}


def write_rows(path: Path, rows: int, width: int) -> str:
    generator = np.random.default_rng(0)
    with path.open("w") as file:
        for row in range(rows):
            indices = np.sort(generator.choice(width - 1, NON_ZEROS - 1, replace=False)) + 1
            pairs = " ".join(f"{index}:0.047" for index in [*indices.tolist(), width])
            file.write(f"{row % 2} {pairs}\n")
    return str(path)


def one_epoch(file: str, options: dict) -> Callable[[], None]:
    """Return a whole `fit`, loading of batches included. Only its first call reads the file."""
    model = LitLogisticRegression(**options)
    data = LibSVMDataModule(train_file=file, test_file=file, val_fraction=0)

    def fit() -> None:
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, data)

    return fit


def peak_gigabytes(file: str, folder: str) -> float:
    """Return the peak resident memory of a whole command: imports, parsing, training, saving."""
    command = [sys.executable, "-m", "lightning_sdr", "fit", "--config", "logistic-libsvm"]
    command += ["--config", "data-dependent-dropout", "--data.train_file", file]
    command += ["--trainer.max_epochs", "1"]
    # A child's peak counts from its parent's, so a small process stands between them.
    measure = [sys.executable, "-c", _PRINT_PEAK_OF_COMMAND, *command]
    peak = subprocess.run(measure, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    return int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9


def run(device: torch.device) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        peak = peak_gigabytes(write_rows(Path(folder, "full"), NEWS20_ROWS, WIDE), folder)
        yield Row("Logistic regression, news20.binary's shape: memory", f"{peak:.2f} GB", "< 2 GB")

        files = {d: write_rows(Path(folder, str(d)), TIMED_ROWS, d) for d in (NARROW, WIDE)}
        for name, options in DROPOUTS.items():
            works = {str(d): one_epoch(file, options) for d, file in files.items()}
            narrow, wide = interleave(works, torch.device("cpu"), rounds=7).values()
            low, middle, high = statistics.quantiles(
                [TIMED_ROWS / seconds for seconds in wide], n=4, method="inclusive"
            )
            what = f"Logistic regression, {name} dropout, d = {WIDE:,}"
            figure = f"{middle:,.0f} ({low:,.0f}–{high:,.0f})"
            yield Row(f"{what}: examples a second", figure, "≥ 5,000")
            yield Row(f"{what}: time against d = {NARROW:,}", ratio(wide, narrow), "≤ 2×")
