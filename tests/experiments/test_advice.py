"""The sentences that open a report, for scores that are made up to need each of them."""

import re

import pytest

from lightning_sdr.experiments.judge.advice import advise
from lightning_sdr.experiments.judge.verdicts import judge, summarize
from lightning_sdr.experiments.records import ArmResult, Measure, Results

BASE = [0.80, 0.82, 0.81, 0.79, 0.83]
WOBBLE = [1, -1, 0, 1, -1]


def shifted(gain, spread):
    return [score + gain + spread * wobble for score, wobble in zip(BASE, WOBBLE, strict=True)]


def measure(arms, base=BASE, mode="max", condition="final", level=None):
    judged = {name: judge(values, base, mode, len(arms), 0.001) for name, values in arms.items()}
    return Measure("test", "f1", mode, condition, level, {"plain": summarize(base), **judged})


def advice(*measures):
    arms = [
        ArmResult(name, usage=f"lines for {name}", seconds_per_epoch=2 + index)
        for index, name in enumerate(measures[0].arms)
    ]
    seeds = list(range(len(measures[0].arms["plain"].values)))
    unused = {"name": "", "tuning_seeds": 1, "noise_draws": 1, "versions": {}, "config": {}}
    asked = {"baseline": "plain", "metric": "f1", "mode": "max", "confidence": 0.95, "target": None}
    return advise(Results(seeds=seeds, measures=list(measures), arms=arms, **unused, **asked))


@pytest.mark.parametrize(
    ("mode", "arm", "said"),
    [
        ("max", "high", "raises the test f1 from 0.81 to 0.86, by 0.05 .* 1.50 times as long"),
        ("min", "low", "lowers the test f1 from 0.81 to 0.78, by 0.03 .* 2.00 times as long"),
    ],
)
def test_the_best_arm_is_advised_with_its_gain_cost_and_lines(mode, arm, said):
    arms = {"high": shifted(0.05, 0.001), "low": shifted(-0.03, 0.001), "mid": shifted(0.02, 0.001)}
    (given,) = advice(measure(arms, mode=mode))
    assert (given.arm, given.usage) == (arm, f"lines for {arm}")
    assert re.match(f"Use {arm}. It {said}", given.text)


@pytest.mark.parametrize(("mode", "sign", "mean"), [("max", 1, 0.86), ("min", -1, 0.76)])
def test_an_unproven_arm_is_named_only_if_its_mean_is_better_than_the_advised_one(mode, sign, mean):
    arms = {"steady": shifted(sign * 0.03, 0.001), "behind": shifted(sign * 0.02, 0.1)}
    (alone,) = advice(measure(arms, mode=mode))
    (rivalled,) = advice(measure({**arms, "erratic": shifted(sign * 0.05, 0.1)}, mode=mode))
    assert (alone.arm, rivalled.arm) == ("steady", "steady")
    assert "better mean" not in alone.text
    assert re.search(f"erratic has a better mean, {mean}, .* --baseline steady ", rivalled.text)


@pytest.mark.parametrize(
    ("values", "base", "said"),
    [
        # The interval is 0.005 ± 2.776 × 0.01 / √5. Half a standard deviation takes 34 pairs.
        (shifted(0.005, 0.01), BASE, "up to 0.017 could have been missed. About 34 seeds .* 0.005"),
        (shifted(0.0005, 1e-5), BASE, "For noise the difference, 0.0005, is too small to matter"),
        (shifted(0, 1e-4), BASE, "more seeds will not help"),
        (shifted(-0.1, 0.01), BASE, "keep the baseline, plain. noise did worse.$"),
        (
            [0.93, 0.95, 0.94, 0.94, 0.95],
            [0.89, 0.91, 0.84, 0.53, 0.87],
            "^No arm was shown to help the test f1, but noise was ahead .* by 0.04 to 0.41",
        ),
        ([0.88, 0.95, 0.94, 0.94, 0.95], [0.89, 0.91, 0.84, 0.53, 0.87], "keep the baseline"),
        ([0.9, 0.5], [0.6, 0.7], "a gain of any size could have been missed"),
        ([None, *BASE[1:]], BASE, "noise diverged"),
        (BASE, [None, *BASE[1:]], "baseline, plain, diverged"),
        ([0.9] * 5, [0.8] * 5, "no verdict: every seed gave the same test f1"),
        ([0.9], [0.8], "no verdict: noise has the best"),
    ],
)
def test_no_arm_is_advised_without_evidence(values, base, said):
    (given,) = advice(measure({"noise": values}, base))
    assert (given.arm, given.usage) == (None, "")
    assert re.search(said, given.text)


@pytest.mark.parametrize(
    "arms",
    [
        {"ann": shifted(0.005, 0.01), "bob": shifted(0.001, 0.05), "cy": shifted(-0.1, 0.01)},
        {"ann": shifted(0.0005, 1e-5), "bob": shifted(0.0002, 1e-5), "cy": shifted(-0.1, 0.01)},
        {"ann": shifted(0.03, 0.001), "bob": shifted(0.05, 0.1), "cy": shifted(0.02, 0.001)},
        {"ann": shifted(-0.1, 0.01), "bob": shifted(-0.2, 0.01), "cy": [None, *BASE[1:]]},
    ],
)
def test_a_sentence_speaks_of_one_arm_and_has_that_arms_figure(arms):
    judged = measure(arms)
    (given,) = advice(judged)
    for sentence in given.text.split(". "):
        named = re.findall(r"\b(?:ann|bob|cy)\b", sentence)
        assert len(named) <= 1
        if "missed" in sentence:
            assert f"up to {judged.arms[named[0]].interval[1]:.2g} " in sentence
        if "too small" in sentence:
            assert f", {judged.arms[named[0]].difference:.2g}," in sentence


def test_the_narrowest_width_is_advised_on_first_with_what_it_costs_unrounded():
    gains = {("final", None): -0.02, ("bits", 4): 0, ("bits", 2): 0.1}
    measures = [
        measure({"rounding": shifted(gain, 0.001)}, condition=condition, level=level)
        for (condition, level), gain in gains.items()
    ]
    rounded, exact = advice(*measures)
    assert re.match("With 2-bit weights: Use rounding.* worse, by 0.02", rounded.text)
    assert exact.arm is None


def test_more_seeds_are_advised_while_any_arm_has_too_few_for_a_verdict():
    arms = {"steady": [0.81, 0.83], "close": [0.79999, 0.81998]}
    (given,) = advice(measure(arms, base=BASE[:2]))
    assert "It takes more seeds to judge steady" in given.text
    assert "will not help" not in given.text
