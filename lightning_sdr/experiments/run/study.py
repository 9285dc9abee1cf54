"""The order of a comparison: tune on validation data, and only then train and test every seed."""

import statistics
from contextlib import closing
from dataclasses import replace

from lightning_sdr.experiments.metrics import merit
from lightning_sdr.experiments.records import FinishedRun
from lightning_sdr.experiments.run.executors import spread
from lightning_sdr.experiments.run.progress import Reporter
from lightning_sdr.experiments.run.scoring import VALIDATION
from lightning_sdr.experiments.run.tasks import Task
from lightning_sdr.experiments.run_spec import Arm, Plan, RunSpec


class Study:
    """A plan's runs. `chosen` has each arm that was run, at the best point of its grid."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._settings = plan, plan.settings
        self.chosen = {name: tried[0] for name, tried in plan.distinct_arms.items()}
        self._reporter = Reporter(plan)
        self._finished: dict[str, FinishedRun] = {}

    def runs(self, run: RunSpec, seeds: int | None = None) -> list[FinishedRun]:
        """Return what `run` came to under each seed, or under the first few `seeds`."""
        return [self._finished[run.seeded(seed).key] for seed in self._settings.seeds[:seeds]]

    def trial_score(self, arm: Arm) -> float | None:
        runs = self.runs(arm.run, self._settings.tuning_seeds)
        scores = [run.score(VALIDATION, self._settings.metric) for run in runs]
        numbers = [score for score in scores if score is not None]
        return statistics.fmean(numbers) if len(numbers) == len(scores) else None

    def carry_out(self, how_to_resume: str) -> None:
        settings = self._settings
        with self._reporter.showing(how_to_resume):
            trials = self._tune() if settings.tuned else []
            final = {name: arm.run for name, arm in self.chosen.items()}
            self._perform("Training", self._tasks(final, trial=False))
            shorter = {
                f"{name}, {length} {run.unit}": run.shortened(length)
                for length in settings.titrate
                for name, run in final.items()
            }
            unwatched = replace(settings, early_stopping=False)
            titration = [replace(task, settings=unwatched) for task in self._tasks(shorter)]
            self._perform("Shorter runs", titration)
        for task in trials + titration:
            task.clear_scratch()

    def _tune(self) -> list[Task]:
        arms, mode = self.plan.distinct_arms, self._settings.mode
        tried = {
            f"{arm.name}, setting {index}": arm.run
            for index, at_one_point in enumerate(zip(*arms.values(), strict=True), 1)
            for arm in at_one_point
        }
        trials = self._tasks(tried, self._settings.tuning_seeds)
        self._perform("Tuning", trials)
        for name, points in arms.items():
            self.chosen[name] = max(points, key=lambda arm: merit(self.trial_score(arm), mode))
        return trials

    def _tasks(
        self, runs: dict[str, RunSpec], seeds: int | None = None, trial: bool = True
    ) -> list[Task]:
        # Seed by seed, so that a mistake in any arm shows early.
        return [
            Task(f"{label}, seed {seed}", run.seeded(seed), self._settings, trial)
            for seed in self._settings.seeds[:seeds]
            for label, run in runs.items()
        ]

    def _perform(self, stage: str, tasks: list[Task]) -> None:
        unique, reporter = {task.run.key: task for task in tasks}, self._reporter
        stored = {key: run for key, task in unique.items() if (run := task.stored())}
        reporter.found(stage, [unique[key] for key in stored.keys() - self._finished], len(unique))
        self._finished |= stored
        left = [
            task for key, task in unique.items() if key not in stored or task.missing(stored[key])
        ]
        # One job stays here, so that Ctrl-C, a debugger and tracebacks work as in a fit.
        elsewhere = self._settings.slurm or self._settings.jobs > 1
        done = (
            spread(left, self._settings) if elsewhere else (reporter.perform_here(t) for t in left)
        )
        with closing(done):
            for count, (task, run) in enumerate(done, 1):
                self._finished[task.run.key] = run
                line = f"{stage} {count}/{len(left)}: {task.label}" + ", diverged" * run.diverged
                if task.run.key in stored:
                    reporter.say(line)
                else:
                    reporter.trained(line, task, run.seconds)
