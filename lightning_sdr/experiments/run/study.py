"""The order of a comparison: tune on validation data, and only then train and test every seed."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import replace

from rich.console import Console

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.metrics import merit
from lightning_sdr.experiments.records import Arm, Candidate, FinishedRun, Outcome, Plan, Study
from lightning_sdr.experiments.run.executors import Workers
from lightning_sdr.experiments.run.probes import VALIDATION, score_of
from lightning_sdr.experiments.run.progress import Reporter
from lightning_sdr.experiments.run.tasks import Task
from lightning_sdr.experiments.run_spec import RunSpec


class _Stages:
    def __init__(self, plan: Plan, workers: Workers, reporter: Reporter) -> None:
        self._plan, self._workers, self._reporter = plan, workers, reporter
        self._finished: dict[str, FinishedRun] = {}

    def tasks(self, runs: Mapping[str, RunSpec], seeds: list[int], trial: bool) -> list[Task]:
        plan, question = self._plan, self._plan.question
        validated = (
            plan.tuned or plan.titrate or question.early_stopping or question.validation_only
        )
        shared = bool(validated), plan.output, plan.keep_weights, plan.placement.threads
        # Seed by seed, so that a mistake in any arm shows early.
        return [
            Task(f"{label}, seed {seed}", run.seeded(seed), question, trial, *shared)
            for seed in seeds
            for label, run in runs.items()
        ]

    def perform(self, stage: str, tasks: list[Task]) -> None:
        unique = list({task.run.key: task for task in tasks}.values())
        stored, left = [], []
        for task in unique:
            if finished := task.folder.read():
                stored.append(task)
                self._finished[task.run.key] = finished
            if finished is None or task.missing(finished):
                left.append(task)
        self._reporter.found(stage, stored, len(unique))
        done = self._workers.finish(left, self._reporter.advance)
        for count, (task, finished) in enumerate(done, 1):
            self._finished[task.run.key] = finished
            self._reporter.finished(f"{stage} {count}/{len(left)}", task, finished)

    def runs(self, run: RunSpec, seeds: list[int]) -> list[FinishedRun]:
        return [self._finished[run.seeded(seed).key] for seed in seeds]

    def trial_score(self, candidate: Candidate) -> float | None:
        runs = self.runs(candidate.run, self._plan.seeds[: self._plan.tuning_seeds])
        scores = [score_of(run, VALIDATION, self._plan.question.metric) for run in runs]
        numbers = [score for score in scores if score is not None]
        return statistics.fmean(numbers) if len(numbers) == len(scores) else None

    def best(self, arm: Arm) -> Candidate:
        if not self._plan.tuned:
            return arm.candidates[0]
        mode = self._plan.question.mode
        return max(arm.candidates, key=lambda one: merit(self.trial_score(one), mode))


def _clear(tasks: Iterable[Task]) -> None:
    for task in tasks:
        if task.folder.scratch.exists():
            with task.folder.locked():
                task.folder.clear_scratch()


def _outcomes(plan: Plan, stages: _Stages) -> list[Outcome]:
    arms, seeds = plan.distinct_arms, plan.seeds
    settings = {
        f"{arm.name}, setting {index + 1}": arm.candidates[index].run
        for index in range(len(arms[0].candidates) if plan.tuned else 0)
        for arm in arms
    }
    trials = stages.tasks(settings, seeds[: plan.tuning_seeds], trial=True)
    stages.perform("Tuning", trials)
    chosen = {arm.name: stages.best(arm) for arm in arms}
    runs = {name: candidate.run for name, candidate in chosen.items()}
    stages.perform("Training", stages.tasks(runs, seeds, trial=False))
    shorter = {
        f"{name}, {length} {run.unit}": run.shortened(length)
        for length in plan.titrate
        for name, run in runs.items()
    }
    unwatched = replace(plan.question, early_stopping=False)
    titration = [replace(task, question=unwatched) for task in stages.tasks(shorter, seeds, True)]
    stages.perform("Shorter runs", titration)
    _clear([*trials, *titration])
    return [
        Outcome(
            arm.name,
            chosen[arm.name],
            stages.runs(runs[arm.name], seeds),
            [(one.point, stages.trial_score(one)) for one in arm.candidates if plan.tuned],
            {n: stages.runs(runs[arm.name].shortened(n), seeds) for n in plan.titrate},
        )
        for arm in arms
    ]


def carry_out(plan: Plan, console: Console) -> Study:
    try:
        (plan.output / "runs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RefusalError(
            f"Cannot create {plan.output / 'runs'} ({error.strerror}); choose another output."
        ) from None
    reporter = Reporter(plan, console)
    with reporter.showing(), Workers(plan.placement, plan.output) as workers:
        return Study(plan, _outcomes(plan, _Stages(plan, workers, reporter)))
