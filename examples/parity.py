"""Hanson's parity experiment: the share of seeds that converge, with and without SDR.

    python examples/parity.py --output parity.json

All seeds train at once, as one batched network. Both arms get the same random search, on seeds
that are not reported. docs/papers.md has the method.
"""

import argparse
import json
import math
import random
from contextlib import nullcontext
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from scipy.stats import binomtest
from torch import nn
from torch.nn import functional as F

from lightning_sdr import WeightNoise
from lightning_sdr.data import ParityDataModule
from lightning_sdr.models import LitParityNet

# Each value is drawn log-uniformly from its range. Momentum and zeta are 1 minus such a draw.
SHARED_RANGES = {"learning_rate": (0.1, 30), "momentum": (0.01, 1), "init_scale": (0.1, 5)}
SDR_RANGES = {"beta": (0.001, 3), "zeta": (0.0003, 0.3), "sigma_init": (0.01, 3)}


@cache
def first_weights(seed, bits, hidden):
    torch.default_generator.manual_seed(seed)
    return list(LitParityNet(num_bits=bits, hidden_units=hidden, init_scale=1).parameters())


class BatchedNets(nn.Module):
    """One `LitParityNet` for each seed, stacked along the first axis of every weight."""

    def __init__(self, seeds, bits, hidden, init_scale):
        super().__init__()
        weights = zip(*(first_weights(seed, bits, hidden) for seed in seeds), strict=True)
        self.stacks = nn.ParameterList(init_scale * torch.stack(same) for same in weights)

    def forward(self, patterns):
        """Return a logit for each seed and pattern."""
        hidden_weight, hidden_bias, output_weight, output_bias = self.stacks
        hidden = torch.sigmoid(hidden_weight @ patterns.T + hidden_bias[..., None])
        return (output_weight @ hidden).squeeze(1) + output_bias


def train(values, seeds, *, bits, hidden, steps):
    """Return the nets after `steps` full-batch steps; with SDR if `values` has its settings."""
    patterns, labels = next(iter(ParityDataModule(num_bits=bits).train_dataloader()))
    nets = BatchedNets(seeds, bits, hidden, values["init_scale"])
    targets = labels.float().expand(len(seeds), -1)
    optimizer = torch.optim.SGD(nets.parameters(), values["learning_rate"], values["momentum"])
    noise = None
    if sdr := {name: values[name] for name in SDR_RANGES if name in values}:
        noise = WeightNoise(nets, **sdr, anneal="constant", early_layer_factor=1.0, seed=seeds[0])
    for _ in range(steps):
        optimizer.zero_grad()
        with noise.sampled() if sdr else nullcontext():
            # Summed over seeds, so that each net has the gradient of its own mean loss.
            loss = F.binary_cross_entropy_with_logits(nets(patterns), targets, reduction="sum")
            (loss / len(patterns)).backward()
        if sdr:
            noise.update()
        optimizer.step()
    return nets


def converged(values, seeds, **task):
    """Say for each seed whether its final mean weights get every pattern right."""
    patterns, labels = next(iter(ParityDataModule(num_bits=task["bits"]).test_dataloader()))
    return (train(values, seeds, **task)(patterns) * (2 * labels - 1) > 0).all(dim=1)


def draw(ranges, trial):
    """Draw a trial's values. Those that the arms share are the same in both."""
    generator = random.Random(trial)
    values = {}
    for name, (low, high) in ranges.items():
        value = float(f"{math.exp(generator.uniform(math.log(low), math.log(high))):.2g}")
        values[name] = round(1 - value, 6) if name in ("momentum", "zeta") else value
    return values


def tune(ranges, rounds, **task):
    """Score ever fewer candidates on ever more seeds, and return the best one's values."""
    candidates = [draw(ranges, trial) for trial in range(rounds[0][0])]
    for keep, seeds in rounds:
        candidates = sorted(
            candidates[:keep], key=lambda values: -int(converged(values, seeds, **task).sum())
        )
    return candidates[0]


def summary(successes):
    count, total = int(successes.sum()), len(successes)
    low, high = binomtest(count, total).proportion_ci(0.95, "exact")
    return {"converged": count, "share": count / total, "interval": [round(low, 4), round(high, 4)]}


def experiment(*, seeds, trials, **task):
    # Reported seeds start at 0, and tuning seeds follow them.
    rounds = [
        (trials, range(seeds, seeds + 32)),
        (math.ceil(trials / 8), range(seeds + 32, seeds + 288)),
    ]
    arms, outcomes = {}, {}
    for arm, ranges in {"none": SHARED_RANGES, "sdr": SHARED_RANGES | SDR_RANGES}.items():
        print(f"Tuning {arm}: {trials} trials", flush=True)
        values = tune(ranges, rounds, **task)
        outcomes[arm] = converged(values, range(seeds), **task)
        arms[arm] = {"values": values, **summary(outcomes[arm])}
    # Tells the noise's part in a gain from that of SDR's other tuned values.
    values = {name: arms["sdr"]["values"][name] for name in SHARED_RANGES}
    successes = converged(values, range(seeds), **task)
    arms["sdr-values-without-noise"] = {"values": values, **summary(successes)}

    only_sdr = int((outcomes["sdr"] & ~outcomes["none"]).sum())
    differing = int((outcomes["sdr"] != outcomes["none"]).sum())
    return {
        "format_version": 1,
        "task": {**task, "seeds": seeds},
        "tuning": {
            "ranges": SHARED_RANGES | SDR_RANGES,
            "rounds": [{"candidates": n, "seeds": [used[0], used[-1]]} for n, used in rounds],
        },
        "arms": arms,
        "mcnemar_p": float(binomtest(only_sdr, differing).pvalue) if differing else 1.0,
        "versions": {name: version(name) for name in ("lightning-sdr", "torch")},
    }


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=4, choices=range(2, 11))
    parser.add_argument("--hidden", type=positive, default=4, help="hidden units")
    parser.add_argument("--steps", type=positive, default=2000, help="full-batch steps in a run")
    parser.add_argument("--seeds", type=positive, default=1000, help="reported seeds")
    parser.add_argument("--trials", type=positive, default=96, help="tuning trials for each arm")
    parser.add_argument("--output", type=Path, help="a new JSON file for the results")
    options = vars(parser.parse_args(argv))
    output = options.pop("output")
    if output and output.exists():
        parser.error(f"{output} exists; name a new file")

    results = experiment(**options)
    for arm, result in results["arms"].items():
        low, high = result["interval"]
        print(f"{arm}: {result['share']:.1%} converge ({low:.1%}–{high:.1%}), {result['values']}")
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
