"""The contents of results.json, from which every table and plot is drawn."""

import platform
import statistics
from importlib.metadata import version
from pathlib import Path

from lightning_sdr.experiments.arms import Arm
from lightning_sdr.experiments.changes import flatten
from lightning_sdr.experiments.curves import digest_histories, steps_to_reach
from lightning_sdr.experiments.files import Json, plain, read_json
from lightning_sdr.experiments.measures import Measure, validation_measure
from lightning_sdr.experiments.runs import Store
from lightning_sdr.experiments.settings import Settings
from lightning_sdr.experiments.study import Outcome
from lightning_sdr.experiments.verdicts import CONFIDENCE, judge, reaches, summarize

_FORMAT, _VERSION = "lightning-sdr results", 1
_CURVE_POINTS = 25
_LIBRARIES = ("lightning-sdr", "torch", "lightning", "torchmetrics", "scipy")


def read_results(path: Path) -> Json:
    return read_json(path, _FORMAT, _VERSION)


def _differences(config: Json, base: Json) -> Json:
    ours, theirs = flatten(config), flatten(base)
    return {key: value for key, value in ours.items() if value != theirs.get(key)}


def _judged(measure: Measure, outcomes: list[Outcome], baseline: str, store: Store) -> Json:
    scores = {o.arm.name: [measure.value(run, store) for run in o.runs] for o in outcomes}
    arms = {name: summarize(values) for name, values in scores.items()}
    for name, values in scores.items():
        if name != baseline:
            arms[name] |= judge(values, scores[baseline], measure.mode, len(scores) - 1)
    fields = {key: value for key, value in vars(measure).items() if key != "probes"}
    return fields | {"arms": plain(arms, 5)}


def _arm(
    outcome: Outcome, settings: Settings, base: Json, target: float | None, store: Store
) -> Json:
    run, records = outcome.runs[0], [store.record(run) for run in outcome.runs]
    histories = [record["history"] for record in records]
    rates = [h["seconds"] / h["epochs"] for h in histories if h["epochs"]]
    arm: Json = {
        "name": outcome.arm.name,
        "changes": _differences(run.config, base),
        "dropout_off": run.dropout_off,
        "runs": [run.key for run in outcome.runs],
        "device": records[0]["device"],
        "steps": max(history["steps"] for history in histories),
        "seconds_per_epoch": plain(statistics.median(rates), 3) if rates else None,
    }
    if outcome.tuning:
        arm["chosen"] = outcome.arm.points[outcome.chosen]
        arm["tuning"] = [
            {"settings": point, "score": plain(scores["mean"], 5)}
            for point, scores in zip(outcome.arm.points, outcome.tuning, strict=True)
        ]
    if target is not None:
        arm["steps_to_target"] = steps_to_reach(histories, settings.metric, target, settings.mode)
    if outcome.titration:
        full = summarize([validation_measure(settings).value(r, store) for r in outcome.runs])
        lengths = outcome.titration | {run.length[0]: full}
        enough = [
            length
            for length, scores in lengths.items()
            if target is not None and reaches(scores["mean"], target, settings.mode)
        ]
        arm["titration"] = {
            "unit": run.length[1],
            "fewest": min(enough, default=None),
            "lengths": [{"length": n} | plain(scores, 5) for n, scores in lengths.items()],
        }
    names = ["train/loss", "val/loss", f"val/{settings.metric}", "noise_to_weight"]
    return arm | digest_histories(histories, names, _CURVE_POINTS)


def assemble(
    settings: Settings,
    base: Json,
    arms: list[Arm],
    baseline: str,
    outcomes: list[Outcome],
    measures: list[Measure],
    store: Store,
) -> Json:
    by_name = {outcome.arm.name: outcome for outcome in outcomes}
    validation, target = validation_measure(settings), None
    if validation in measures:
        target = summarize([validation.value(run, store) for run in by_name[baseline].runs])["mean"]
    runs = [run for outcome in outcomes for run in outcome.runs]
    # The loss is judged only where the model reports one; the main metric must be there.
    kept = [
        measure
        for measure in measures
        if measure is measures[0] or all(measure.logged(run, store) for run in runs)
    ]
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "name": settings.name,
        "baseline": baseline,
        "metric": settings.metric,
        "mode": settings.mode,
        "seeds": settings.seeds,
        "tuning_seeds": settings.tuning_seeds,
        "noise_draws": settings.noise_draws,
        "confidence": CONFIDENCE,
        "target": plain(target, 5),
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        "config": base,
        "measures": [_judged(measure, outcomes, baseline, store) for measure in kept],
        "arms": [
            _arm(by_name[arm.name], settings, base, target, store)
            if arm.identical_to is None
            else {"name": arm.name, "identical_to": arm.identical_to}
            for arm in arms
        ],
    }
