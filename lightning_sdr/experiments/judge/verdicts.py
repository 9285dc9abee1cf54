"""Paired differences between two arms, and what they allow one to say."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import structs
from scipy import stats

from lightning_sdr.experiments.metrics import Mode, merit
from lightning_sdr.experiments.records import Scores

CONFIDENCE = 0.95
POWER = 0.8
NO_DIFFERENCE = "no difference detected"
TOO_SMALL = "too small to matter"
TOO_FEW = "no verdict: too few seeds"
ONE_SCORE = "no verdict: every seed gave the same score"
# A score that counts examples can tie, or differ alike, in two or three seeds by chance.
_FEWEST_SEEDS_WITHOUT_SPREAD = 4

Values = Sequence[float | None]


def summarize(values: Values) -> Scores:
    """Return the seeds' mean and spread. A diverged seed, None, leaves the arm without either."""
    numbers = [value for value in values if value is not None]
    if len(numbers) < len(values):
        return Scores(list(values), None, None)
    spread = statistics.stdev(numbers) if len(numbers) > 1 else None
    return Scores(list(values), statistics.fmean(numbers), spread)


def usual_negligible(score: float | None, mode: Mode) -> float:
    """Return a thousandth of `score`, or less for a share that is close to 1."""
    if score is not None and mode == "max" and 0 < score <= 1:
        return min(score / 1000, (1 - score) / 100)
    return abs(score or 0) / 1000


def _critical(seeds: int, comparisons: int) -> float:
    # Bonferroni's rule: the intervals of all the arms then hold together.
    return float(stats.t.isf((1 - CONFIDENCE) / 2 / comparisons, seeds - 1))


def judge(
    values: Values, baseline: Values, mode: Mode, comparisons: int, negligible: float = 0.0
) -> Scores:
    """Compare `values` with the `baseline`'s, seed by seed, as one of `comparisons` arms."""
    scores = summarize(values)
    if diverged := sum(value is None for value in values):
        return structs.replace(scores, verdict=f"diverged in {diverged} of {len(values)} seeds")
    ours, theirs = ([x for x in side if x is not None] for side in (values, baseline))
    if len(theirs) < len(ours):
        return structs.replace(scores, verdict="no verdict: the baseline diverged")
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean, seeds = statistics.fmean(differences), len(differences)
    scores = structs.replace(scores, difference=mean)
    if seeds == 1:
        return structs.replace(scores, verdict="no verdict: one seed")
    error = statistics.stdev(differences) / seeds**0.5
    rounding = 1e-6 * max(map(abs, [*ours, *theirs]))
    if all(max(side) - min(side) <= rounding for side in (ours, theirs)):
        return structs.replace(scores, verdict=ONE_SCORE)
    if error <= rounding and seeds < _FEWEST_SEEDS_WITHOUT_SPREAD:
        return structs.replace(scores, verdict=TOO_FEW)
    margin = error * _critical(seeds, comparisons)
    if abs(mean) <= max(margin, rounding):
        verdict = NO_DIFFERENCE
    elif abs(mean) <= negligible:
        verdict = TOO_SMALL
    else:
        verdict = "better" if merit(mean, mode) > 0 else "worse"
    return structs.replace(scores, interval=(mean - margin, mean + margin), verdict=verdict)


def judge_arms(
    values: Mapping[str, Values], baseline: str, mode: Mode, negligible: float | None
) -> dict[str, Scores]:
    base, others = summarize(values[baseline]), len(values) - 1
    if negligible is None:
        negligible = usual_negligible(base.mean, mode)
    return {
        name: base if name == baseline else judge(own, base.values, mode, others, negligible)
        for name, own in values.items()
    }


def seeds_to_detect(gain: float, spread: float, comparisons: int, most: int) -> int | None:
    """Return the fewest seeds that find `gain` with `POWER`, where differences have sd `spread`."""
    for seeds in range(2, most + 1):
        shift = gain / spread * seeds**0.5
        with np.errstate(divide="ignore"):  # Older SciPy warns on the way to the right answer.
            power = stats.nct.sf(_critical(seeds, comparisons), seeds - 1, min(shift, 1e3))
        if power >= POWER:
            return seeds
    return None


def reaches(score: float | None, target: float, mode: Mode) -> bool:
    # The margin forgives float32 sums taken in another order.
    return merit(score, mode) >= merit(target, mode) - 1e-6 * abs(target)
