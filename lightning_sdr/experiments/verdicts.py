"""Paired differences between two arms, and what they allow one to say."""

import statistics
from collections.abc import Sequence

from lightning_sdr.experiments.files import Json
from lightning_sdr.experiments.metrics import merit

CONFIDENCE = 0.95
NO_DIFFERENCE = "no difference detected"
# A score that counts examples can differ by the same amount in two or three seeds by chance.
_FEWEST_SEEDS_WITHOUT_SPREAD = 4

Scores = Sequence[float | None]


def summarize(scores: Scores) -> Json:
    """Return the seeds' mean and spread. A diverged seed, None, leaves the arm without either."""
    values = [score for score in scores if score is not None]
    whole = len(values) == len(scores)
    return {
        "values": list(scores),
        "mean": statistics.fmean(values) if whole else None,
        "sd": statistics.stdev(values) if whole and len(values) > 1 else None,
    }


def judge(scores: Scores, baseline: Scores, mode: str, comparisons: int) -> Json:
    """Compare `scores` with the `baseline`'s, seed by seed.

    The paired t interval is widened by Bonferroni's rule, so that the intervals of all
    `comparisons` arms hold together with 95% confidence.
    """
    from scipy import stats  # Slow to import, and every `fit` imports this package.

    if diverged := sum(score is None for score in scores):
        return {"verdict": f"diverged in {diverged} of {len(scores)} seeds"}
    pairs = [
        (a, b) for a, b in zip(scores, baseline, strict=True) if a is not None and b is not None
    ]
    if len(pairs) < len(scores):
        return {"verdict": "no verdict: the baseline diverged"}
    differences = [ours - theirs for ours, theirs in pairs]
    mean = statistics.fmean(differences)
    if len(pairs) == 1:
        return {"difference": mean, "verdict": "no verdict: one seed"}
    error = statistics.stdev(differences) / len(pairs) ** 0.5
    rounding = 1e-6 * max(abs(score) for pair in pairs for score in pair)
    if error <= rounding < abs(mean) and len(pairs) < _FEWEST_SEEDS_WITHOUT_SPREAD:
        return {"difference": mean, "verdict": "no verdict: too few seeds"}
    margin = error * float(stats.t.isf((1 - CONFIDENCE) / 2 / comparisons, len(pairs) - 1))
    if abs(mean) <= max(margin, rounding):
        verdict = NO_DIFFERENCE
    else:
        verdict = "better" if merit(mean, mode) > 0 else "worse"
    return {"difference": mean, "interval": [mean - margin, mean + margin], "verdict": verdict}


def reaches(score: float | None, target: float, mode: str) -> bool:
    # The margin forgives float32 sums taken in another order.
    return merit(score, mode) >= merit(target, mode) - 1e-6 * abs(target)
