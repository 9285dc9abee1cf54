"""The contents of results.json, from which every table and plot is drawn."""

import platform
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec
from msgspec import structs

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.judge.advice import advise
from lightning_sdr.experiments.judge.curves import steps_to_reach, with_histories
from lightning_sdr.experiments.judge.verdicts import (
    CONFIDENCE,
    judge,
    reaches,
    summarize,
    usual_negligible,
)
from lightning_sdr.experiments.metrics import Mode
from lightning_sdr.experiments.plan.usage import shown, shown_changes, usage
from lightning_sdr.experiments.records import (
    ArmResult,
    FinishedRun,
    Measure,
    Outcome,
    Plan,
    Probe,
    Question,
    Results,
    Scores,
    ShorterRuns,
    Split,
    Titration,
    Trial,
    without_praise,
)
from lightning_sdr.experiments.run.probes import VALIDATION, conditions, score_of, splits
from lightning_sdr.experiments.stored import rounded

_DIGITS = 5
_CURVE_POINTS = 25
_LIBRARIES = ("lightning-sdr", "torch", "lightning", "torchmetrics", "scipy")


def shared_splits(question: Question, runs: list[FinishedRun]) -> list[Split]:
    """Return the splits that every run was scored on, with the one that decides first."""
    each = [splits(question, run) for run in runs]
    return [split for split in each[0] if all(split in scored for scored in each)]


def _judged(
    runs: dict[str, list[FinishedRun]],
    baseline: str,
    value: Callable[[FinishedRun], float | None],
    mode: Mode = "min",
    negligible: float | None = None,
) -> dict[str, Scores]:
    values = {name: list(map(value, seeds)) for name, seeds in runs.items()}
    base = summarize(values[baseline])
    if negligible is None:
        negligible = usual_negligible(base.mean, mode)
    arms = {
        name: base if name == baseline else judge(own, base.values, mode, len(runs) - 1, negligible)
        for name, own in values.items()
    }
    return msgspec.convert(rounded(msgspec.to_builtins(arms), _DIGITS), dict[str, Scores])


def _mean_score(probes: dict[bool, list[Probe]], metric: str, run: FinishedRun) -> float | None:
    return summarize([score_of(run, probe, metric) for probe in probes[run.has_batch_norm]]).mean


def _training_loss(run: FinishedRun) -> float | None:
    return None if run.diverged else run.history.curves["train/loss"][-1][2]


def _on_split(
    question: Question, runs: list[FinishedRun], split: Split, judged: Callable[..., Any]
) -> Iterator[Measure]:
    metric, mode = question.metric, question.mode
    logged = [run.metrics(Probe(split)) for run in runs]
    has_loss = any(logged) and all(metrics is None or "loss" in metrics for metrics in logged)
    both = zip(conditions(question, split, False), conditions(question, split, True), strict=True)
    for (condition, level, plain), (_, _, refreshed) in both:
        if condition == "refreshed" and not any(run.has_batch_norm for run in runs):
            continue
        value = partial(_mean_score, {False: plain, True: refreshed})
        arms = judged(partial(value, metric), mode, question.negligible)
        grid = question.rounding_grid if condition == "bits" else None
        yield Measure(split, metric, mode, condition, level, arms, grid, plain[0].group_size)
        if has_loss and level is None and metric != "loss":
            yield Measure(split, "loss", "min", condition, None, judged(partial(value, "loss")))


def judge_measures(plan: Plan, outcomes: list[Outcome]) -> list[Measure]:
    """Return every measure that all the runs have; the first is the main one."""
    runs = [run for outcome in outcomes for run in outcome.runs]
    judged = partial(_judged, {one.arm.name: one.runs for one in outcomes}, plan.baseline)
    if not (scored := shared_splits(plan.question, runs)):
        raise RefusalError("Some arms have only test data and some only validation data.")
    measures = [one for split in scored for one in _on_split(plan.question, runs, split, judged)]
    if all(run.diverged or "train/loss" in run.history.curves for run in runs):
        training = Measure("training", "loss", "min", "final", None, judged(_training_loss))
        place = sum((m.split, m.condition) == (scored[0], "final") for m in measures)
        measures.insert(place, without_praise(training))
    return measures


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
