"""One run's folder and its whole work, in whichever process: train unless stored, then score."""

import gc
import logging
import os
import shutil
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from lightning.fabric.utilities.warnings import PossibleUserWarning
from msgspec import structs

from lightning_sdr._output import writing
from lightning_sdr.experiments.metrics import require
from lightning_sdr.experiments.records import (
    RUN,
    FinishedRun,
    Placement,
    Probe,
    Question,
    Score,
    StateDict,
)
from lightning_sdr.experiments.run.inputs import Inputs, changed
from lightning_sdr.experiments.run.probes import VALIDATION, all_probes
from lightning_sdr.experiments.run.scoring import Scorer
from lightning_sdr.experiments.run.session import Session
from lightning_sdr.experiments.run.training import Progress, train
from lightning_sdr.experiments.run_spec import RunSpec, digest


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        for block in iter(partial(stream.read, 2**22), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


@dataclass(frozen=True)
class RunFolder:
    """Holds run.json and weights.pt, and in `scratch` whatever only an unfinished run needs."""

    path: Path

    @property
    def scratch(self) -> Path:
        return self.path / "scratch"

    def locked(self) -> FileLock:
        """Another comparison may be at the same run. The lock ends with its process."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / "lock")

    def read(self) -> FinishedRun | None:
        path = self.path / "run.json"
        return RUN.read(path) if path.exists() else None

    def write(self, finished: FinishedRun) -> None:
        RUN.write(self.path / "run.json", finished)

    def _files(self, name: str) -> list[Path]:
        return [self.scratch / f"{digest(name)}.pt", *[self.path / "weights.pt"] * (name == "last")]

    def save_weights(self, name: str, weights: StateDict, keep: bool) -> int:
        """Store the weights, in `scratch` unless they are the last and to be kept."""
        path = self._files(name)[-1 if keep else 0]
        with writing(path, replace=True) as stream:
            torch.save({name: weights}, stream)
        return _checksum(path)

    def load_weights(self, name: str, checksum: int) -> StateDict | None:
        """Return None if they were not kept, or are no longer as they were written."""
        for path in self._files(name):
            if path.is_file() and _checksum(path) == checksum:
                weights: StateDict = torch.load(path, weights_only=True)[name]
                return weights
        return None

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def size(self) -> int:
        files = (self.path / "run.json", self.path / "weights.pt")
        return sum(file.stat().st_size for file in files if file.exists())


@dataclass(frozen=True)
class Task:
    """A `trial` is scored on validation data only, and keeps its scratch for a later task."""

    label: str
    run: RunSpec
    question: Question
    trial: bool
    placement: Placement

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.placement.output / "runs" / self.run.key)

    def missing(self, finished: FinishedRun) -> list[Probe]:
        metric = self.question.metric
        taken = {s.probe for s in finished.scores if s.metrics is None or metric in s.metrics}
        wanted = [VALIDATION] if self.trial else all_probes(self.question, finished)
        return [probe for probe in wanted if probe not in taken]


def _restore_environment(saved: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(saved)


@contextmanager
def plain_lightning() -> Iterator[None]:
    """Hide the banner and the advice that each of many Trainers would repeat, and hide Slurm."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.INFO, logging.root.manager.disable))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec.*")
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")
        stack.callback(_restore_environment, dict(os.environ))
        # Lightning's way to say that the job is not its own to divide, checkpoint or queue again.
        os.environ["SLURM_JOB_NAME"] = "interactive"
        yield


def _weights(task: Task, finished: FinishedRun) -> dict[str, StateDict | None] | None:
    """Return the weights that the missing scores need, or None if only training can give them."""
    if task.question.needs_validation and not finished.has_validation:
        return None  # Training says what is wrong, before its first step.
    weights: dict[str, StateDict | None] = {}
    for name in {probe.weights for probe in task.missing(finished)}:
        if name not in finished.checksums:
            return None
        checksum = finished.checksums[name]
        weights[name] = None if checksum is None else task.folder.load_weights(name, checksum)
        if checksum is not None and weights[name] is None:
            return None
    return weights


def _train_and_score(
    task: Task, inputs: Inputs, gpu: int | None, progress: Progress | None
) -> FinishedRun:
    folder, start = task.folder, time.monotonic()
    finished, session = folder.read(), None
    weights = None if finished is None or changed(finished.inputs) else _weights(task, finished)
    if finished is None or weights is None:
        trained = train(task.run, task.question, inputs, folder.scratch, gpu, progress)
        weights, session, keep = trained.weights, trained.session, task.placement.keep_weights
        finished = structs.replace(
            trained.finished,
            checksums={
                name: None if one is None else folder.save_weights(name, one, keep)
                for name, one in weights.items()
            },
            seconds=time.monotonic() - start,
            inputs=inputs.stamps(),
        )
        folder.write(finished)
        for checkpoint in folder.scratch.glob("*.ckpt"):
            checkpoint.unlink()
    scorer, scores = None, {score.probe: score for score in finished.scores}
    for probe in task.missing(finished):
        if (state := weights[probe.weights]) is None:
            scores[probe] = Score(probe, None)
            continue
        session = session or Session.untrained(task.run, folder.scratch, gpu)
        scorer = scorer or Scorer(session, task.question.metric)
        scores[probe] = scorer.score(state, probe)
        require(task.question.metric, scores[probe].metrics or {}, probe.split)
    stamps = inputs.stamps() | finished.inputs
    finished = structs.replace(finished, scores=list(scores.values()), inputs=stamps)
    folder.write(finished)
    if not task.trial:
        folder.clear_scratch()
    return finished


def perform(task: Task, gpu: int | None = None, progress: Progress | None = None) -> FinishedRun:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(task.placement.threads)
        stack.enter_context(plain_lightning())
        stack.enter_context(task.folder.locked())
        # A Trainer and its model refer to each other, so finished runs would pile up. Freezing
        # spares the collector the libraries' million objects.
        gc.freeze()
        stack.callback(gc.unfreeze)
        stack.callback(gc.collect)
        inputs = Inputs(task.run.paths, task.placement.output)
        stack.enter_context(inputs.watching())
        return _train_and_score(task, inputs, gpu, progress)
