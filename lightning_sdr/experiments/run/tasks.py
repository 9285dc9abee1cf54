"""One run's folder and its whole work, in whichever process: train unless stored, then score."""

import gc
import logging
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from msgspec import structs

from lightning_sdr._output import writing
from lightning_sdr.experiments.metrics import require
from lightning_sdr.experiments.options import Settings
from lightning_sdr.experiments.records import RUN, FinishedRun, Probe, Score
from lightning_sdr.experiments.run.scoring import VALIDATION, Scorer, all_probes
from lightning_sdr.experiments.run.session import Session
from lightning_sdr.experiments.run.training import Progress, Weights, load_intact, train
from lightning_sdr.experiments.run_spec import RunSpec

_RECORD, _WEIGHTS = "run.json", "weights.pt"


@dataclass(frozen=True)
class Task:
    """A `trial` is scored on validation data only, and keeps its scratch for a later task."""

    label: str
    run: RunSpec
    settings: Settings
    trial: bool

    @property
    def folder(self) -> Path:
        return self.settings.output / "runs" / self.run.key

    @property
    def scratch(self) -> Path:
        """Holds what only an unfinished run needs."""
        return self.folder / "scratch"

    def stored(self) -> FinishedRun | None:
        return RUN.read(self.folder / _RECORD) if (self.folder / _RECORD).exists() else None

    def missing(self, finished: FinishedRun) -> list[Probe]:
        metric = self.settings.metric
        taken = {s.probe for s in finished.scores if s.metrics is None or metric in s.metrics}
        wanted = [VALIDATION] if self.trial else all_probes(self.settings, finished)
        return [probe for probe in wanted if probe not in taken]

    def store(self, finished: FinishedRun, weights: Weights) -> None:
        """Replace the run. A kill on the way must leave no record beside other weights."""
        (self.folder / _RECORD).unlink(missing_ok=True)
        files = {self.scratch: dict(weights)}
        if self.settings.keep_weights or (self.folder / _WEIGHTS).exists():
            files[self.folder] = {"last": files[self.scratch].pop("last")}
        for folder, contents in files.items():
            with writing(folder / _WEIGHTS, replace=True) as stream:
                torch.save(contents, stream)
        RUN.write(self.folder / _RECORD, finished)
        for checkpoint in self.scratch.glob("*.ckpt"):
            checkpoint.unlink()

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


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


def _reusable(task: Task) -> tuple[FinishedRun, Weights] | None:
    """Return the stored run, unless only training can give the scores that it lacks."""
    finished = task.stored()
    if finished is None:
        return None
    if task.settings.needs_validation and not finished.has_validation:
        return None  # Training says what is wrong, before its first step.
    weights = load_intact(task.folder / _WEIGHTS) | load_intact(task.scratch / _WEIGHTS)
    enough = all(probe.weights in weights for probe in task.missing(finished))
    return (finished, weights) if enough else None


def _train_and_score(task: Task, gpu: int | None, progress: Progress | None) -> FinishedRun:
    metric, scorer = task.settings.metric, None
    if reusable := _reusable(task):
        finished, weights = reusable
    else:
        finished, weights, session = train(task.run, task.settings, task.scratch, gpu, progress)
        task.store(finished, weights)
        scorer = Scorer(session, metric)
    scores = {score.probe: score for score in finished.scores}
    for probe in task.missing(finished):
        if (state := weights[probe.weights]) is None:
            scores[probe] = Score(probe, None)
            continue
        if scorer is None:
            session = Session(task.run, task.scratch, gpu)
            session.rehearse()
            scorer = Scorer(session, metric)
        scores[probe] = scorer.score(state, probe)
        require(metric, scores[probe].metrics or {}, probe.split)
    finished = structs.replace(finished, scores=list(scores.values()))
    RUN.write(task.folder / _RECORD, finished)
    if not task.trial:
        task.clear_scratch()
    return finished


def perform(task: Task, gpu: int | None = None, progress: Progress | None = None) -> FinishedRun:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(task.settings.threads)
        stack.enter_context(plain_lightning())
        # A Trainer and its model refer to each other, so finished runs would pile up. Freezing
        # spares the collector the libraries' million objects.
        gc.freeze()
        stack.callback(gc.unfreeze)
        stack.callback(gc.collect)
        return _train_and_score(task, gpu, progress)
