"""The contents of results.json, from which every table and plot is drawn."""

import platform
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version

import msgspec
from msgspec import structs

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.judge.advice import advise
from lightning_sdr.experiments.judge.curves import steps_to_reach, with_histories
from lightning_sdr.experiments.judge.usage import usage
from lightning_sdr.experiments.judge.verdicts import CONFIDENCE, judge_arms, reaches, summarize
from lightning_sdr.experiments.plan.describing import shown
from lightning_sdr.experiments.records import (
    ArmResult,
    FinishedRun,
    Measure,
    Probe,
    Results,
    Scores,
    ShorterRuns,
    Titration,
    Trial,
    without_praise,
)
from lightning_sdr.experiments.run.scoring import VALIDATION, conditions, splits
from lightning_sdr.experiments.run.study import Study
from lightning_sdr.experiments.run_spec import Arm, RunSpec
from lightning_sdr.experiments.stored import rounded

_DIGITS = 5
_CURVE_POINTS = 25
_LIBRARIES = ("lightning-sdr", "torch", "lightning", "torchmetrics", "scipy")


def _mean_score(probes: list[Probe], metric: str, run: FinishedRun) -> float | None:
    return summarize([run.score(probe, metric) for probe in probes]).mean


def _training_loss(run: FinishedRun) -> float | None:
    return None if run.diverged else run.history.curves["train/loss"][-1][2]


def _measures(study: Study, runs: list[FinishedRun]) -> Iterator[Measure]:
    """Yield every measure that all the `runs` have, the main one first."""
    settings = study.plan.settings
    metric, mode = settings.metric, settings.mode

    def judged(
        value: Callable[[FinishedRun], float | None], main: bool = False
    ) -> dict[str, Scores]:
        values = {name: list(map(value, study.runs(arm.run))) for name, arm in study.chosen.items()}
        asked = (mode, settings.negligible) if main else ("min", None)
        arms = msgspec.to_builtins(judge_arms(values, settings.baseline, *asked))
        return msgspec.convert(rounded(arms, _DIGITS), dict[str, Scores])

    each = [splits(settings, run) for run in runs]
    if not (shared := [split for split in each[0] if all(split in scored for scored in each)]):
        raise RefusalError("Some arms have only test data and some only validation data.")
    has_training_loss = all(run.diverged or "train/loss" in run.history.curves for run in runs)
    for split in shared:
        logged = [run.metrics(Probe(split)) for run in runs]
        has_loss = any(logged) and all(metrics is None or "loss" in metrics for metrics in logged)
        for condition, level, probes in conditions(settings, split):
            if condition == "refreshed" and not any(run.has_batch_norm for run in runs):
                continue
            arms = judged(partial(_mean_score, probes, metric), main=True)
            grid = settings.rounding_grid if condition == "bits" else None
            yield Measure(split, metric, mode, condition, level, arms, grid, probes[0].group_size)
            if has_loss and level is None and metric != "loss":
                arms = judged(partial(_mean_score, probes, "loss"))
                yield Measure(split, "loss", "min", condition, None, arms)
            if has_training_loss and (split, condition) == (shared[0], "final"):
                arms = judged(_training_loss)
                yield without_praise(Measure("training", "loss", "min", "final", None, arms))


def _validated(study: Study, run: RunSpec) -> Scores:
    return summarize([one.score(VALIDATION, study.plan.settings.metric) for one in study.runs(run)])


def _titration(study: Study, full: RunSpec, target: float | None) -> Titration:
    settings = study.plan.settings
    runs = [*map(full.shortened, settings.titrate), full]
    scores = {run.length: _validated(study, run) for run in runs}
    enough = [
        length
        for length, reached in scores.items()
        if target is not None and reaches(reached.mean, target, settings.mode)
    ]
    rows = [ShorterRuns(n, *rounded([s.values, s.mean, s.sd], _DIGITS)) for n, s in scores.items()]
    return Titration(full.unit, min(enough, default=None), rows)


def _arm(study: Study, chosen: Arm, target: float | None) -> ArmResult:
    settings, runs = study.plan.settings, study.runs(chosen.run)
    histories = [run.history for run in runs]
    paces = [history.seconds / history.epochs for history in histories if history.epochs]
    tried = study.plan.arms[chosen.name] if settings.tuned else []
    arm = ArmResult(
        name=chosen.name,
        changes=chosen.changes,
        dropout_off=chosen.run.dropout_off,
        usage=usage(chosen),
        runs=[chosen.run.seeded(seed).key for seed in settings.seeds],
        device=runs[0].device,
        steps=max(history.steps for history in histories),
        seconds_per_epoch=rounded(statistics.median(paces), 3) if paces else None,
        chosen=shown(chosen.point) if tried else None,
        tuning=[Trial(shown(one.point), rounded(study.trial_score(one), _DIGITS)) for one in tried],
        steps_to_target=None
        if target is None
        else steps_to_reach(histories, settings.metric, target, settings.mode),
        titration=_titration(study, chosen.run, target) if settings.titrate else None,
    )
    return with_histories(arm, histories, _CURVE_POINTS)


def _notes(study: Study, split: str) -> list[str]:
    notes, settings = list(study.plan.notes), study.plan.settings
    if split == "validation":
        if not settings.validation_only:
            notes.append("There is no test_step or no test data, so scores are on validation data.")
        if settings.tuned or settings.early_stopping:
            notes.append("The same data chose the settings, so the scores are a little optimistic.")
    return notes


def judge_study(study: Study) -> Results:
    plan, settings, chosen = study.plan, study.plan.settings, study.chosen
    runs = [run for arm in chosen.values() for run in study.runs(arm.run)]
    measures = list(_measures(study, runs))
    validated = any(measure.split == "validation" for measure in measures)
    target = _validated(study, chosen[settings.baseline].run).mean if validated else None
    results = Results(
        name=settings.name,
        notes=_notes(study, measures[0].split),
        baseline=settings.baseline,
        metric=settings.metric,
        mode=settings.mode,
        seeds=list(settings.seeds),
        tuning_seeds=settings.tuning_seeds,
        noise_draws=settings.noise_draws,
        confidence=CONFIDENCE,
        negligible=settings.negligible,
        norms_follow_rounding=True,
        target=rounded(target, _DIGITS),
        versions={"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        config=plan.config,
        measures=measures,
        arms=[
            _arm(study, chosen[name], target)
            if name in chosen
            else ArmResult(name, plan.twins[name])
            for name in plan.arms
        ],
    )
    return structs.replace(results, advice=advise(results))
