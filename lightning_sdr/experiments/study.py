"""The order of a comparison: tune, train every seed, titrate, and only then read test data."""

from dataclasses import dataclass, replace

from rich.console import Console

from lightning_sdr.experiments.arms import Arm
from lightning_sdr.experiments.files import Json
from lightning_sdr.experiments.measures import Measure, plan_measures, validation_measure
from lightning_sdr.experiments.metrics import merit
from lightning_sdr.experiments.runs import Run, Store
from lightning_sdr.experiments.settings import Settings
from lightning_sdr.experiments.training import ALWAYS_MONITORED, Needs
from lightning_sdr.experiments.verdicts import summarize
from lightning_sdr.experiments.workers import Task, Workers


@dataclass(frozen=True)
class Outcome:
    """What one arm came to. `tuning` and `titration` hold validation scores."""

    arm: Arm
    runs: list[Run]
    chosen: int
    tuning: list[Json]
    titration: dict[int, Json]


class Study:
    def __init__(
        self, settings: Settings, arms: list[Arm], store: Store, jobs: int, console: Console
    ) -> None:
        for length, unit in {run.length for arm in arms for run in arm.candidates}:
            if settings.titrate and settings.titrate[-1] >= length:
                raise ValueError(
                    f"titrate takes lengths below the full run's {length} {unit}, "
                    f"got {settings.titrate[-1]}."
                )
        self._settings, self._store = settings, store
        self._arms = [arm for arm in arms if arm.identical_to is None]
        self._validation = validation_measure(settings)
        self._tuned = len(arms[0].candidates) > 1
        uses = (self._tuned, settings.titrate, settings.early_stopping, settings.validation_only)
        self._needs = Needs(settings.metric, settings.mode, any(uses), not settings.validation_only)
        self._workers = Workers(store, self._needs, jobs, console)

    def carry_out(self) -> tuple[list[Outcome], list[Measure]]:
        settings = self._settings
        tuning = self._tune()
        chosen = {name: self._best(scores) for name, scores in tuning.items()}
        runs = {arm.name: arm.candidates[chosen[arm.name]] for arm in self._arms}
        shorter = {
            (name, length): run.shortened(length)
            for length in settings.titrate
            for name, run in runs.items()
        }
        titration = self._tasks(
            {f"{name}, {n} {run.length[1]}": run for (name, n), run in shorter.items()},
            settings.seeds,
            [self._validation],
        )
        runs = {name: self._with_best_weights(run) for name, run in runs.items()}
        later = sum(task.run.length[0] for task in titration if not self._store.finished(task.run))
        self._workers.perform("Training", self._tasks(runs, settings.seeds, []), later)
        self._workers.perform("Titrating", titration)

        splits = ["test"] * self._needs.test + ["validation"] * self._has_validation(runs)
        measures = plan_measures(settings, splits, runs.values())
        self._workers.perform("Scoring", self._tasks(runs, settings.seeds, measures))
        outcomes = [
            Outcome(
                arm,
                [runs[arm.name].seeded(seed) for seed in settings.seeds],
                chosen[arm.name],
                tuning[arm.name],
                {
                    n: self._validated(shorter[arm.name, n], settings.seeds)
                    for n in settings.titrate
                },
            )
            for arm in self._arms
        ]
        return outcomes, measures

    def _tune(self) -> dict[str, list[Json]]:
        if not self._tuned:
            return {arm.name: [] for arm in self._arms}
        settings = self._settings
        seeds = settings.seeds[: settings.tuning_seeds]
        runs = {
            f"{arm.name}, setting {index + 1}": arm.candidates[index]
            for index in range(len(self._arms[0].candidates))
            for arm in self._arms
        }
        full = sum(arm.candidates[0].length[0] for arm in self._arms)
        later = full * (len(settings.seeds) - len(seeds))
        later += sum(settings.titrate) * len(self._arms) * len(settings.seeds)
        self._workers.perform("Tuning", self._tasks(runs, seeds, [self._validation]), later)
        return {
            arm.name: [self._validated(run, seeds) for run in arm.candidates] for arm in self._arms
        }

    def _best(self, tuning: list[Json]) -> int:
        merits = [merit(scores["mean"], self._settings.mode) for scores in tuning]
        return merits.index(max(merits)) if merits else 0

    def _with_best_weights(self, run: Run) -> Run:
        """Return another run if early stopping needs weights that the stored ones did not keep."""
        monitor = (self._settings.metric, self._settings.mode)
        if not self._settings.early_stopping or monitor in ALWAYS_MONITORED:
            return run
        stored = filter(self._store.finished, map(run.seeded, self._settings.seeds))
        kept = all(self._store.record(one).get("monitor") == list(monitor) for one in stored)
        return run if kept else replace(run, monitor=monitor)

    def _validated(self, run: Run, seeds: list[int]) -> Json:
        return summarize([self._validation.value(run.seeded(seed), self._store) for seed in seeds])

    def _has_validation(self, runs: dict[str, Run]) -> bool:
        records = (self._store.record(run.seeded(self._settings.seeds[0])) for run in runs.values())
        curve = f"val/{self._settings.metric}"
        return self._needs.validation or any(curve in r["history"]["curves"] for r in records)

    @staticmethod
    def _tasks(runs: dict[str, Run], seeds: list[int], measures: list[Measure]) -> list[Task]:
        probes = list(dict.fromkeys(probe for measure in measures for probe in measure.probes))
        # Seed by seed, so that a mistake in any arm shows early.
        return [
            Task(f"{label}, seed {seed}", run.seeded(seed), probes)
            for seed in seeds
            for label, run in runs.items()
        ]
