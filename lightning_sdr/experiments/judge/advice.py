"""What to do about a comparison's verdicts, in a few plain sentences."""

import shlex
import statistics

from lightning_sdr.experiments.judge.verdicts import (
    NO_DIFFERENCE,
    ONE_SCORE,
    TOO_FEW,
    TOO_SMALL,
    seeds_to_detect,
    usual_negligible,
)
from lightning_sdr.experiments.metrics import merit
from lightning_sdr.experiments.plan.changes import as_arguments
from lightning_sdr.experiments.records import Advice, ArmResult, Measure, Results, Scores

_MOST_SEEDS_ADVISED = 1000
# Timings of a few short epochs vary by this much.
_SAME_TIME = 0.05
# By chance, an arm leads in all of five seeds once in 32 times.
_FEWEST_SEEDS_FOR_A_LEAD = 5
_SITUATIONS = {
    "bits": "With {}-bit weights: ",
    "weight_noise": "Under weight noise of {}: ",
    "early_stopping": "With early stopping: ",
}


def _usage(arm: ArmResult) -> str:
    """Results of the first version hold only the changes, which are flags of `fit`."""
    return arm.usage or shlex.join(as_arguments(list(arm.changes.items())))


class _Reading:
    """One measure's verdicts. A gain is a difference with its sign turned to the better side."""

    def __init__(self, results: Results, measure: Measure) -> None:
        self._results, self._measure = results, measure
        self._name, self._base = results.baseline, measure.arms[results.baseline]
        self._others = {name: row for name, row in measure.arms.items() if name != self._name}
        self._score = f"{measure.split} {measure.metric}"

    def _with(self, verdict: str) -> list[str]:
        return [
            name for name, row in self._others.items() if (row.verdict or "").startswith(verdict)
        ]

    def _gain(self, name: str) -> float:
        return merit(self._others[name].difference, self._measure.mode)

    def _gains(self, row: Scores) -> list[float]:
        return sorted(merit(end, self._measure.mode) for end in row.interval or (0, 0))

    def advice(self) -> Advice:
        if not self._others:
            return Advice(f"Only {self._name} was run, so there is nothing to compare it with.")
        if self._base.mean is None:
            return Advice(f"The baseline, {self._name}, diverged; lower its learning rate.")
        if better := [name for name in self._with("better") if self._others[name].mean is not None]:
            return self._recommend(sorted(better, key=self._gain, reverse=True))
        if unjudged := self._unjudged():
            return Advice(" ".join([unjudged, *self._harms()]))
        outcome = self._steady_lead() or f"so keep the baseline, {self._name}."
        opening = f"No arm was shown to help the {self._score}, {outcome}"
        return Advice(" ".join([opening, *self._too_small(), *self._harms(), *self._missed()]))

    def _negligible(self) -> float:
        given = self._results.negligible
        return usual_negligible(self._base.mean, self._measure.mode) if given is None else given

    def _differences(self, name: str) -> list[float]:
        pairs = zip(self._others[name].values, self._base.values, strict=True)
        return [a - b for a, b in pairs if a is not None and b is not None]

    def _steady_lead(self) -> str:
        """An erratic baseline widens the interval, and is no reason to advise that baseline."""
        for name in sorted(self._with(NO_DIFFERENCE), key=self._gain, reverse=True):
            gains = [merit(one, self._measure.mode) for one in self._differences(name)]
            if len(gains) >= _FEWEST_SEEDS_FOR_A_LEAD and min(gains) > self._negligible():
                return (
                    f"but {name} was ahead of {self._name} in all {len(gains)} seeds, by "
                    f"{min(gains):.2g} to {max(gains):.2g}, so add seeds before you decide."
                )
        return ""

    def _recommend(self, better: list[str]) -> Advice:
        name, row = better[0], self._others[better[0]]
        low, high = self._gains(row)
        verb = "raises" if self._measure.mode == "max" else "lowers"
        sentences = [
            f"Use {name}. It {verb} the {self._score} from {self._base.mean:.4g} to "
            f"{row.mean:.4g}, by {self._gain(name):.2g} (95% interval {low:.2g} to {high:.2g})"
            f"{self._cost(name)}."
        ]
        main = self._results.measures[0]
        exact = main.arms[name]
        if self._measure is not main and exact.verdict == "worse" and exact.difference:
            loss = abs(exact.difference)
            sentences.append(f"With its exact final weights it is worse, by {loss:.2g}.")
        sentences += [f"{other} also beat {self._name}." for other in better[1:]]
        sentences += self._unproven_rival(name)
        arm = next(arm for arm in self._results.arms if arm.name == name)
        return Advice(" ".join([*sentences, *self._harms()]), name, _usage(arm))

    def _unproven_rival(self, advised: str) -> list[str]:
        """Verdicts are against the baseline alone, so they do not rank the other arms."""
        rival = max([advised, *self._with(NO_DIFFERENCE)], key=self._gain)
        if rival == advised:
            return []
        return [
            f"{rival} has a better mean, {self._others[rival].mean:.4g}, but was not shown to "
            f"beat {self._name}.",
            f"Add --baseline {shlex.quote(advised)} to judge the others against it.",
        ]

    def _cost(self, name: str) -> str:
        paces = {arm.name: arm.seconds_per_epoch for arm in self._results.arms}
        ours, theirs = paces[name], paces[self._name]
        if not (ours and theirs):
            return ""
        if abs(ours / theirs - 1) < _SAME_TIME:
            return ", and takes about the same time an epoch as the baseline"
        return f", and takes {ours / theirs:.2f} times as long an epoch as the baseline"

    def _unjudged(self) -> str:
        if any(row.interval for row in self._others.values()):
            return ""
        if self._with(ONE_SCORE):
            return (
                f"There is no verdict: every seed gave the same {self._score}, so the seeds are "
                "one observation. Let the seed reach the first weights or the batches' order, or "
                "choose a finer metric."
            )
        if names := self._with("no verdict"):
            best = max(names, key=self._gain)
            lead = best if self._gain(best) > 0 else self._name
            return (
                f"There is no verdict: {lead} has the best {self._score}, but that takes more "
                "seeds to tell from chance. Run again with --seeds 5."
            )
        return ""

    def _harms(self) -> list[str]:
        found = [(self._with("worse"), "did worse"), (self._with("diverged"), "diverged")]
        return [f"{name} {what}." for names, what in found for name in names]

    def _too_small(self) -> list[str]:
        return [
            f"For {name} the difference, {abs(self._gain(name)):.2g}, is too small to matter."
            for name in self._with(TOO_SMALL)
        ]

    def _hidden_gain(self, name: str, reach: float) -> str:
        if self._measure.mode == "max" and 0 < (self._base.mean or 0) <= 1 < reach:
            return f"For {name}, with so few seeds, a gain of any size could have been missed."
        return f"For {name}, a gain of up to {reach:.2g} could have been missed."

    def _missed(self) -> list[str]:
        """Say how large a gain may be hidden, and what would bring it out."""
        if unjudged := self._with(TOO_FEW):
            return [
                f"It takes more seeds to judge {', '.join(unjudged)}; run again with --seeds 5."
            ]
        if not (undecided := self._with(NO_DIFFERENCE)):
            return []
        negligible = self._negligible()
        reach = {name: self._gains(self._others[name])[1] for name in undecided}
        if not (hopeful := [name for name in undecided if reach[name] > negligible]):
            return ["Any gain that was missed is too small to matter, so more seeds will not help."]
        name, widest = max(hopeful, key=self._gain), max(hopeful, key=reach.__getitem__)
        missed = [self._hidden_gain(one, reach[one]) for one in dict.fromkeys([widest, name])]
        differences = self._differences(name)
        if len(differences) < 2 or not (spread := statistics.stdev(differences)):
            return missed
        # The gain that was seen, or else one as large as the seeds' spread that is not ruled out.
        seen = self._gain(name)
        sought = seen if seen > negligible else max(min(spread, reach[name] / 2), negligible)
        question = f"would settle whether {name} gains {sought:.2g}."
        seeds = seeds_to_detect(sought, spread, len(self._others), _MOST_SEEDS_ADVISED)
        if seeds is None:
            return [*missed, f"Not even {_MOST_SEEDS_ADVISED:,} seeds {question}"]
        return [*missed, f"About {max(seeds, len(differences) + 1)} seeds {question}"]


def advise(results: Results) -> list[Advice]:
    """Advise on the harshest of each condition that was asked about, then on the main measure."""
    main = results.measures[0]
    harshest = {
        measure.condition: measure
        for measure in results.measures
        if (measure.split, measure.metric) == (main.split, main.metric)
    }
    asked = [harshest[condition] for condition in _SITUATIONS if condition in harshest]
    advice: list[Advice] = []
    for measure in [*asked, main] if len(main.arms) > 1 else [main]:
        one = _Reading(results, measure).advice()
        situation = _SITUATIONS.get(
            measure.condition, "With the exact final weights, not rounded or perturbed: "
        )
        opening = situation.format(measure.level) if asked and len(main.arms) > 1 else ""
        repeated = any(earlier.arm == one.arm for earlier in advice)
        advice.append(Advice(opening + one.text, one.arm, "" if repeated else one.usage))
    return advice
