"""The contents of results.json, from which every table and plot is drawn."""

import platform
import statistics
from collections import Counter
from importlib.metadata import version

from msgspec import structs

from lightning_sdr.experiments.judge.advice import advise
from lightning_sdr.experiments.judge.curves import steps_to_reach, with_histories
from lightning_sdr.experiments.judge.measures import judge_measures
from lightning_sdr.experiments.judge.verdicts import CONFIDENCE, reaches, summarize
from lightning_sdr.experiments.plan.usage import shown, shown_changes, usage
from lightning_sdr.experiments.records import (
    ArmResult,
    FinishedRun,
    Outcome,
    Plan,
    Results,
    Scores,
    ShorterRuns,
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
    full = outcome.arm.run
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
    chosen, question = outcome.arm, plan.question
    histories = [run.history for run in outcome.runs]
    paces = [history.seconds / history.epochs for history in histories if history.epochs]
    arm = ArmResult(
        name=chosen.name,
        changes=shown_changes(chosen),
        dropout_off=chosen.run.dropout_off,
        usage=usage(chosen),
        runs=[chosen.run.seeded(seed).key for seed in plan.seeds],
        device=outcome.runs[0].device,
        steps=max(history.steps for history in histories),
        seconds_per_epoch=rounded(statistics.median(paces), 3) if paces else None,
        chosen=shown(chosen.point) if outcome.tuning else None,
        tuning=[Trial(shown(point), rounded(score, 5)) for point, score in outcome.tuning],
        steps_to_target=None
        if target is None
        else steps_to_reach(histories, question.metric, target, question.mode),
        titration=_titration(outcome, plan, target) if outcome.titration else None,
    )
    return with_histories(arm, histories, _CURVE_POINTS)


def _notes(plan: Plan, outcomes: list[Outcome], split: str) -> list[str]:
    notes = list(plan.notes)
    if split == "validation":
        if not plan.question.validation_only:
            notes.append("There is no test_step or no test data, so scores are on validation data.")
        if plan.tuned or plan.question.early_stopping:
            notes.append("The same data chose the settings, so the scores are a little optimistic.")
    stamps = {pair for outcome in outcomes for run in outcome.runs for pair in run.inputs.items()}
    if changed := sorted(path for path, n in Counter(path for path, _ in stamps).items() if n > 1):
        notes.append(f"{changed[0]} changed between the runs; if they read it, compare again.")
    return notes


def judge_outcomes(plan: Plan, outcomes: list[Outcome]) -> Results:
    question, measures = plan.question, judge_measures(plan, outcomes)
    by_name = {outcome.arm.name: outcome for outcome in outcomes}
    validated = any(measure.split == "validation" for measure in measures)
    target = _validated(by_name[plan.baseline].runs, plan).mean if validated else None
    results = Results(
        name=plan.name,
        notes=_notes(plan, outcomes, measures[0].split),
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
        measures=measures,
        arms=[
            _arm(by_name[name], plan, target)
            if name in by_name
            else ArmResult(name, plan.twins[name])
            for name in plan.arms
        ],
    )
    return structs.replace(results, advice=advise(results))
