"""The scores that a comparison judges: which metric, on which data, with which weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.judge.verdicts import judge, summarize, usual_negligible
from lightning_sdr.experiments.metrics import Mode
from lightning_sdr.experiments.records import (
    FinishedRun,
    Measure,
    Outcome,
    Plan,
    Probe,
    Question,
    Scores,
    Split,
    without_praise,
)
from lightning_sdr.experiments.run.probes import conditions, score_of, splits
from lightning_sdr.experiments.stored import rounded

_DIGITS = 5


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
        grid = question.grid if condition == "bits" else None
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
