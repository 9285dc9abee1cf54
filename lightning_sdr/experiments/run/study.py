"""The order of a comparison: tune on validation data, and only then train and test every seed."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from rich.console import Console

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.metrics import merit
from lightning_sdr.experiments.records import Arm, FinishedRun, Outcome, Plan
from lightning_sdr.experiments.run.executors import Workers
from lightning_sdr.experiments.run.inputs import changed, stamp
from lightning_sdr.experiments.run.probes import VALIDATION, score_of
from lightning_sdr.experiments.run.progress import Reporter
from lightning_sdr.experiments.run.tasks import Task
from lightning_sdr.experiments.run_spec import RunSpec


class _Stages:
    def __init__(self, plan: Plan, workers: Workers, reporter: Reporter) -> None:
        self._plan, self._workers, self._reporter = plan, workers, reporter
        self._finished: dict[str, FinishedRun] = {}

    def tasks(self, runs: Mapping[str, RunSpec], seeds: list[int], trial: bool) -> list[Task]:
        plan = self._plan
        # Seed by seed, so that a mistake in any arm shows early.
        return [
            Task(f"{label}, seed {seed}", run.seeded(seed), plan.question, trial, plan.placement)
            for seed in seeds
            for label, run in runs.items()
        ]

    def perform(self, stage: str, tasks: list[Task]) -> None:
        unique = list({task.run.key: task for task in tasks}.values())
        stored, left, replaced, stamp_once = [], [], set(), cache(stamp)
        for task in unique:
            finished = task.folder.read()
            if finished and (path := changed(finished.inputs, stamp_once)):
                replaced.add(path)
                finished = None
            if finished:
                stored.append(task)
                self._finished[task.run.key] = finished
            if finished is None or task.missing(finished):
                left.append(task)
        for path in sorted(replaced):
            self._reporter.say(f"{stage}: {path} has changed, so the runs that used it train again")
        self._reporter.found(stage, stored, len(unique))
        done = self._workers.finish(left, self._reporter.advance)
        for count, (task, finished) in enumerate(done, 1):
            self._finished[task.run.key] = finished
            self._reporter.finished(f"{stage} {count}/{len(left)}", task, finished)

    def runs(self, run: RunSpec, seeds: list[int]) -> list[FinishedRun]:
        return [self._finished[run.seeded(seed).key] for seed in seeds]

    def trial_score(self, arm: Arm) -> float | None:
        runs = self.runs(arm.run, self._plan.seeds[: self._plan.tuning_seeds])
        scores = [score_of(run, VALIDATION, self._plan.question.metric) for run in runs]
        numbers = [score for score in scores if score is not None]
        return statistics.fmean(numbers) if len(numbers) == len(scores) else None

    def best(self, tried: list[Arm]) -> Arm:
        if not self._plan.tuned:
            return tried[0]
        return max(tried, key=lambda arm: merit(self.trial_score(arm), self._plan.question.mode))


def _outcomes(plan: Plan, stages: _Stages) -> list[Outcome]:
    seeds = plan.seeds
    settings = {
        f"{arm.name}, setting {index}": arm.run
        for index, arms in enumerate(zip(*plan.distinct_arms.values(), strict=True), 1)
        for arm in arms
        if plan.tuned
    }
    trials = stages.tasks(settings, seeds[: plan.tuning_seeds], trial=True)
    stages.perform("Tuning", trials)
    chosen = [stages.best(tried) for tried in plan.distinct_arms.values()]
    stages.perform("Training", stages.tasks({a.name: a.run for a in chosen}, seeds, trial=False))
    shorter = {
        f"{arm.name}, {length} {arm.run.unit}": arm.run.shortened(length)
        for length in plan.titrate
        for arm in chosen
    }
    unwatched = replace(plan.question, early_stopping=False)
    titration = [replace(task, question=unwatched) for task in stages.tasks(shorter, seeds, True)]
    stages.perform("Shorter runs", titration)
    for folder in (task.folder for task in trials + titration if task.folder.scratch.exists()):
        with folder.locked():
            folder.clear_scratch()
    return [
        Outcome(
            arm,
            stages.runs(arm.run, seeds),
            [(one.point, stages.trial_score(one)) for one in plan.arms[arm.name] if plan.tuned],
            {length: stages.runs(arm.run.shortened(length), seeds) for length in plan.titrate},
        )
        for arm in chosen
    ]


def carry_out(plan: Plan, console: Console) -> list[Outcome]:
    runs = plan.placement.output / "runs"
    try:
        runs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RefusalError(
            f"Cannot create {runs} ({error.strerror}); choose another output."
        ) from None
    reporter = Reporter(plan, console)
    with reporter.showing(), Workers(plan.placement) as workers:
        return _outcomes(plan, _Stages(plan, workers, reporter))
