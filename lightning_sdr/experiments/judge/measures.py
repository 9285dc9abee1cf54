"""The scores that a comparison judges: which metric, on which data, with which weights."""

from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from lightning_sdr.experiments.judge.verdicts import judge, summarize, usual_negligible
from lightning_sdr.experiments.metrics import Mode
from lightning_sdr.experiments.records import FinishedRun, Measure, Probe, Scores, Split, Study
from lightning_sdr.experiments.run.perturbations import grid_name
from lightning_sdr.experiments.run.probes import conditions, score_of, splits
from lightning_sdr.experiments.stored import rounded

_DIGITS = 5


def _runs(study: Study) -> list[FinishedRun]:
    return [run for outcome in study.outcomes for run in outcome.runs]


def shared_splits(study: Study) -> list[Split]:
    """Return the splits that every run was scored on, with the one that decides first."""
    each = [splits(study.plan.question, run) for run in _runs(study)]
    return [split for split in each[0] if all(split in scored for scored in each)]


def _judged(
    study: Study, value: Callable[[FinishedRun], float | None], mode: Mode, negligible: float | None
) -> dict[str, Scores]:
    values = {outcome.name: [value(run) for run in outcome.runs] for outcome in study.outcomes}
    baseline = summarize(values[study.plan.baseline])
    if negligible is None:
        negligible = usual_negligible(baseline.mean, mode)
    arms = {
        name: baseline
        if name == study.plan.baseline
        else judge(own, baseline.values, mode, len(values) - 1, negligible)
        for name, own in values.items()
    }
    return msgspec.convert(rounded(msgspec.to_builtins(arms), _DIGITS), dict[str, Scores])


def _mean_score(probes: dict[bool, list[Probe]], metric: str, run: FinishedRun) -> float | None:
    return summarize([score_of(run, probe, metric) for probe in probes[run.has_batch_norm]]).mean


def _training_loss(run: FinishedRun) -> float | None:
    return None if run.diverged else run.history.curves["train/loss"][-1][2]


def _on_split(study: Study, split: Split) -> Iterator[Measure]:
    question, runs = study.plan.question, _runs(study)
    logged = [run.metrics(Probe(split)) for run in runs]
    has_loss = any(logged) and all(metrics is None or "loss" in metrics for metrics in logged)
    both = zip(conditions(question, split, False), conditions(question, split, True), strict=True)
    for (condition, level, plain), (_, _, refreshed) in both:
        if condition == "refreshed" and not any(run.has_batch_norm for run in runs):
            continue
        value = partial(_mean_score, {False: plain, True: refreshed})
        arms = _judged(study, partial(value, question.metric), question.mode, question.negligible)
        bits, group_size = plain[0].bits, plain[0].group_size
        grid = grid_name(bits) if bits else None
        yield Measure(
            split, question.metric, question.mode, condition, level, arms, grid, group_size
        )
        if has_loss and level is None and question.metric != "loss":
            arms = _judged(study, partial(value, "loss"), "min", None)
            yield Measure(split, "loss", "min", condition, None, arms)


def judge_measures(study: Study) -> list[Measure]:
    """Return every measure that all the runs have; the first is the main one."""
    measures = [one for split in shared_splits(study) for one in _on_split(study, split)]
    if all(run.diverged or "train/loss" in run.history.curves for run in _runs(study)):
        arms = _judged(study, _training_loss, "min", None)
        first = measures[0]
        place = sum((m.split, m.condition) == (first.split, "final") for m in measures)
        measures.insert(place, Measure("training", "loss", "min", "final", None, arms))
    return measures
