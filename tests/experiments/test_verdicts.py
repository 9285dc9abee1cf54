import numpy as np
import pytest
from scipy import stats

from lightning_sdr.experiments.judge.verdicts import (
    NO_DIFFERENCE,
    ONE_SCORE,
    TOO_SMALL,
    judge,
    seeds_to_detect,
    summarize,
)
from lightning_sdr.experiments.records import Scores

TRIALS = 1500
# 5%, and three standard errors of the simulation.
MOST_FALSE = 0.05 + 3 * (0.05 * 0.95 / TRIALS) ** 0.5


def verdicts(scores):
    control, *arms = scores.tolist()
    return [judge(arm, control, "max", len(arms)).verdict for arm in arms]


def share_with_a_finding(experiments):
    return np.mean([bool({"better", "worse"} & set(verdicts(one))) for one in experiments])


@pytest.mark.parametrize(("arms", "seeds"), [(1, 5), (3, 5), (4, 3)])
def test_arms_that_differ_only_in_their_noise_are_rarely_told_apart(arms, seeds):
    generator = np.random.default_rng(0)
    shared = generator.normal(0.9, 0.02, (TRIALS, 1, seeds))
    experiments = shared + generator.normal(0, 0.005, (TRIALS, arms + 1, seeds))
    assert 0.025 < share_with_a_finding(experiments) < MOST_FALSE


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_that_holds_for_scores_that_count_a_few_mistakes(seeds):
    experiments = 1 - np.random.default_rng(1).poisson(1, (TRIALS, 2, seeds)) / 359
    assert share_with_a_finding(experiments) < MOST_FALSE


def test_a_planted_gain_is_found_under_a_larger_spread_between_seeds():
    generator = np.random.default_rng(2)
    scores = generator.normal(0.8, 0.05, (300, 1, 5)) + generator.normal(0, 0.003, (300, 4, 5))
    scores += np.array([0, 0.015, -0.015, 0])[:, None]
    found = np.array([verdicts(one) for one in scores])
    assert np.mean(found[:, 0] == "better") > 0.95
    assert np.mean(found[:, 1] == "worse") > 0.95
    assert np.mean(found[:, 2] == NO_DIFFERENCE) > 0.95


def test_the_interval_is_the_paired_one_at_the_corrected_level():
    ours, theirs = [0.5, 0.7, 0.65, 0.4], [0.9, 1.05, 1.0, 0.85]
    expected = stats.ttest_rel(ours, theirs).confidence_interval(1 - 0.05 / 3)
    assert judge(ours, theirs, "min", 3).interval == pytest.approx(list(expected))
    assert judge(ours, theirs, "min", 3).verdict == "better"
    assert judge(ours, theirs, "max", 3).verdict == "worse"


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([2.0], [1.0], "no verdict: one seed"),
        ([2.0, 3.0], [1.0, 2.0], "no verdict: too few seeds"),
        ([2.0] * 5, [1.0] * 5, ONE_SCORE),
        ([2.0, 3.0, 4.0, 5.0], [1.0, 2.0, 3.0, 4.0], "better"),
        ([1.0, 2.0], [1.0, 2.0], "no verdict: too few seeds"),
        ([1.0, 2.0] * 2, [1.0, 2.0] * 2, NO_DIFFERENCE),
        ([1 + 1e-8, 2 + 1e-8] * 3, [1.0, 2.0] * 3, NO_DIFFERENCE),
        ([9.0, None, 9.1], [1.0, 1.0, 1.0], "diverged in 1 of 3 seeds"),
        ([9.0, 9.1], [1.0, None], "no verdict: the baseline diverged"),
    ],
)
def test_edge_cases(ours, theirs, verdict):
    assert judge(ours, theirs, "max", 1).verdict == verdict


def test_a_diverged_seed_is_not_averaged_away():
    assert summarize([1.0, None, 3.0]) == Scores([1.0, None, 3.0], None, None)


@pytest.mark.parametrize(("negligible", "verdict"), [(0.02, TOO_SMALL), (0.005, "better")])
def test_a_certain_but_tiny_difference_is_called_that(negligible, verdict):
    assert judge([1.011, 2.009, 3.01], [1.0, 2.0, 3.0], "max", 1, negligible).verdict == verdict


def test_the_advised_seeds_find_the_gain_four_times_in_five():
    seeds = seeds_to_detect(0.8, 1.0, 3, 1000)

    def power(count):
        differences = np.random.default_rng(3).normal(0.8, 1.0, (20_000, count))
        return np.mean(stats.ttest_1samp(differences, 0, axis=1).pvalue < 0.05 / 3)

    assert power(seeds - 2) < 0.79 < power(seeds)
    assert seeds_to_detect(0.001, 1.0, 3, 100) is None
