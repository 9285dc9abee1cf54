"""The scores that a comparison judges: which metric, on which data, with which weights."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from lightning_sdr.experiments.metrics import require
from lightning_sdr.experiments.runs import Run, Store
from lightning_sdr.experiments.scoring import Probe, stored_scores
from lightning_sdr.experiments.settings import Settings

VALIDATION = Probe("validation")


@dataclass(frozen=True)
class Measure:
    split: str
    metric: str
    mode: str
    condition: str = "final"
    level: float | None = None
    probes: tuple[Probe, ...] = ()

    def logged(self, run: Run, store: Store) -> bool:
        """Say whether the model reports this metric, as far as a diverged run can tell."""
        record = store.record(run)
        if self.split == "training":
            return "train/loss" in record["history"]["curves"] or bool(record["diverged"])
        scores = stored_scores(run, store, self.probes[0])
        return scores is None or self.metric in scores

    def value(self, run: Run, store: Store) -> float | None:
        """Return the run's score, averaged over the probes, or None if the run diverged."""
        if self.split == "training":
            record = store.record(run)
            return None if record["diverged"] else record["history"]["curves"]["train/loss"][-1][2]
        values = []
        for probe in self.probes:
            scores = stored_scores(run, store, probe)
            # An accuracy computed from outputs that overflowed is no score.
            if scores is None or scores.get("loss", 0) is None:
                return None
            require(self.metric, scores, self.split)
            values.append(scores[self.metric])
        return None if None in values else statistics.fmean(values)


def validation_measure(settings: Settings) -> Measure:
    return Measure("validation", settings.metric, settings.mode, probes=(VALIDATION,))


def plan_measures(settings: Settings, splits: list[str], runs: Iterable[Run]) -> list[Measure]:
    """Return every measure; the first is the main one."""
    main = (settings.metric, settings.mode)
    metrics = [main] if settings.metric == "loss" else [main, ("loss", "min")]
    # Such an arm refreshes BatchNorm by itself, and that alone can pass for a gain from noise.
    sustained = any((run.config["sdr"] or {}).get("noise_ratio") for run in runs)
    measures = []
    for split in splits:
        measures += [Measure(split, *metric, probes=(Probe(split),)) for metric in metrics]
        if split == splits[0]:
            measures.append(Measure("training", "loss", "min"))
        if settings.early_stopping:
            best = (Probe(split, f"{settings.mode} {settings.metric}"),)
            measures += [
                Measure(split, *metric, "early_stopping", None, best) for metric in metrics
            ]
        if settings.bits or settings.weight_noise or sustained:
            probes: tuple[Probe, ...] = (Probe(split, refreshed=True),)
            measures += [Measure(split, *metric, "refreshed", None, probes) for metric in metrics]
        for bits in settings.bits:
            probes = (Probe(split, refreshed=True, bits=bits),)
            measures.append(Measure(split, *main, "bits", bits, probes))
        for level in settings.weight_noise:
            draws = range(settings.noise_draws)
            probes = tuple(Probe(split, refreshed=True, noise=level, draw=draw) for draw in draws)
            measures.append(Measure(split, *main, "weight_noise", level, probes))
    return measures
