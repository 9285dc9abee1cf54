"""The contents of results.json, from which every table and plot is drawn."""

import platform
import statistics
from importlib.metadata import version

from msgspec import structs

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.judge.advice import advise
from lightning_sdr.experiments.judge.curves import steps_to_reach, with_histories
from lightning_sdr.experiments.judge.measures import judge_measures, shared_splits
from lightning_sdr.experiments.judge.verdicts import CONFIDENCE, reaches, summarize
from lightning_sdr.experiments.records import (
    ArmResult,
    FinishedRun,
    Outcome,
    Plan,
    Results,
    Scores,
    ShorterRuns,
    Study,
    Titration,
    Trial,
)
from lightning_sdr.experiments.run.probes import VALIDATION, score_of
from lightning_sdr.experiments.stored import rounded

_CURVE_POINTS = 25
_LIBRARIES = ("lightning-sdr", "torch", "lightning", "torchmetrics", "scipy")


def _validated(runs: list[FinishedRun], plan: Plan) -> Scores:
    return summarize([score_of(run, VALIDATION, plan.question.metric) for run in runs])


def _titration(outcome: Outcome, plan: Plan, target: float | None) -> Titration:
    full = outcome.chosen.run
    lengths = outcome.titration | {full.length: outcome.runs}
    scores = {length: _validated(runs, plan) for length, runs in lengths.items()}
    enough = [
        length
        for length, reached in scores.items()
        if target is not None and reaches(reached.mean, target, plan.question.mode)
    ]
    rows = [ShorterRuns(n, *rounded([s.values, s.mean, s.sd], 5)) for n, s in scores.items()]
    return Titration(full.unit, min(enough, default=None), rows)


def _arm(outcome: Outcome, plan: Plan, target: float | None) -> ArmResult:
    chosen, question = outcome.chosen, plan.question
    histories = [run.history for run in outcome.runs]
    paces = [history.seconds / history.epochs for history in histories if history.epochs]
    arm = ArmResult(
        name=outcome.name,
        changes=chosen.changes,
        dropout_off=chosen.run.dropout_off,
        usage=chosen.usage,
        runs=[chosen.run.seeded(seed).key for seed in plan.seeds],
        device=outcome.runs[0].device,
        steps=max(history.steps for history in histories),
        seconds_per_epoch=rounded(statistics.median(paces), 3) if paces else None,
        chosen=chosen.point if outcome.tuning else None,
        tuning=[Trial(point, rounded(score, 5)) for point, score in outcome.tuning],
        steps_to_target=None
        if target is None
        else steps_to_reach(histories, question.metric, target, question.mode),
        titration=_titration(outcome, plan, target) if outcome.titration else None,
    )
    return with_histories(arm, histories, _CURVE_POINTS)


def _notes(study: Study) -> list[str]:
    plan, notes = study.plan, list(study.plan.notes)
    if shared_splits(study)[0] == "validation":
        if not plan.question.validation_only:
            notes.append("There is no test_step or no test data, so scores are on validation data.")
        if plan.tuned or plan.question.early_stopping:
            notes.append("The same data chose the settings, so the scores are a little optimistic.")
    return notes


def judge_study(study: Study) -> Results:
    plan, question = study.plan, study.plan.question
    if not (splits := shared_splits(study)):
        raise RefusalError("Some arms have only test data and some only validation data.")
    outcomes = {outcome.name: outcome for outcome in study.outcomes}
    target = _validated(outcomes[plan.baseline].runs, plan).mean if "validation" in splits else None
    results = Results(
        name=plan.name,
        notes=_notes(study),
        baseline=plan.baseline,
        metric=question.metric,
        mode=question.mode,
        seeds=plan.seeds,
        tuning_seeds=plan.tuning_seeds,
        noise_draws=question.noise_draws,
        confidence=CONFIDENCE,
        negligible=question.negligible,
        target=rounded(target, 5),
        versions={"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        config=plan.config,
        measures=judge_measures(study),
        arms=[
            _arm(outcomes[arm.name], plan, target)
            if arm.identical_to is None
            else ArmResult(arm.name, arm.identical_to)
            for arm in plan.arms
        ],
    )
    return structs.replace(results, advice=advise(results))
