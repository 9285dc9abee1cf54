"""Ways to prepare a character-level GPT for rounding, scored after torchao's own `quantize_`.

python results/low-bit-gpt/run.py data/tinyshakespeare.txt

Each way fine-tunes one shared starting model. Finished runs are kept in runs.json, beside this
file, and are not repeated; the table is printed from there.
"""

import copy
import json
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

from lightning_sdr import RelativeNoise, Rounding, WeightNoise

RUNS = Path(__file__).with_name("runs.json")
WIDTH, CONTEXT, BATCH, GROUP = 64, 64, 32, 32
FIRST_STEPS, FURTHER_STEPS = 3000, 300
RATES, SEEDS = (1e-3, 3e-3, 1e-2), (1, 2, 3)
EXACT = 0

# Each way's rule, or the width of torchao's QAT; and the widths that choose its learning rate.
WAYS = {
    "Plain training": (None, [EXACT]),
    "RelativeNoise(0.3)": (RelativeNoise(0.3, ramp=0.5), [2, 3]),
    **{f"torchao's QAT, {bits} bits": (bits, [bits]) for bits in (2, 3)},
    **{
        f"Rounding({bits}{', scale_gradient' * through})": (
            Rounding(bits, group_size=GROUP, scale_gradient=through),
            np.atleast_1d(bits).tolist(),
        )
        for bits in (2, 3, (2, 3, 4))
        for through in (False, True)
    },
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        hidden = (nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *hidden)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.tokens = nn.Embedding(characters, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        head = (nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))
        self.body = nn.Sequential(Block(), Block(), Block(), *head)

    def forward(self, rows):
        logits = self.body(self.tokens(rows[:, :-1]) + self.places)
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@cache
def splits():
    _, codes = np.unique(np.fromfile(sys.argv[1], np.uint8), return_inverse=True)
    parts = torch.tensor(codes).tensor_split([len(codes) * 90 // 100, len(codes) * 95 // 100])
    return dict(zip(("train", "validation", "test"), parts, strict=True))


def train(model, steps, rate, seed, noise=None):
    rows = splits()["train"].unfold(0, CONTEXT + 1, 1)
    picks = torch.randint(len(rows), (steps, BATCH), generator=torch.Generator().manual_seed(seed))
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for pick in picks:
        optimizer.zero_grad()
        with noise.sampled() if noise else nullcontext():
            model(rows[pick]).backward()
        if noise:
            noise.update()
        optimizer.step()
        schedule.step()
    return model


@cache
def starting_model():
    torch.manual_seed(0)
    return train(Gpt(int(splits()["train"].max()) + 1), FIRST_STEPS, 1e-2, seed=0)


@torch.no_grad()
def loss(model, split, bits):
    if bits != EXACT:
        model = copy.deepcopy(model)
        quantize_(model, IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), PerGroup(GROUP)))
    rows = splits()[split].unfold(0, CONTEXT + 1, CONTEXT)
    return sum(model(part).item() * len(part) for part in rows.split(BATCH)) / len(rows)


def fine_tune(method, rate, seed):
    model, noise = copy.deepcopy(starting_model()), None
    if isinstance(method, int):
        grid = IntxFakeQuantizeConfig(getattr(torch, f"int{method}"), group_size=GROUP)
        quantize_(model, QATConfig(weight_config=grid, step="prepare"))
    elif method:
        noise = WeightNoise(
            model, rule=method, include="body.*", total_steps=FURTHER_STEPS, seed=seed
        )
    train(model, FURTHER_STEPS, rate, seed, noise)
    if isinstance(method, int):
        quantize_(model, QATConfig(step="convert"))
    return model


def run_way(method, aims):
    models = {rate: fine_tune(method, rate, SEEDS[0]) for rate in RATES}
    tuning = {r: np.mean([loss(m, "validation", b) for b in aims]) for r, m in models.items()}
    rate = min(tuning, key=tuning.get)
    finals = [models[rate], *(fine_tune(method, rate, seed) for seed in SEEDS[1:])]
    test = {str(bits): [loss(model, "test", bits) for model in finals] for bits in (EXACT, 4, 3, 2)}
    return {"validation": tuning, "learning_rate": rate, "test": test}


def interval(values):
    low, high = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    return f"{np.mean(values):.0f}% [{low:.0f}, {high:.0f}]"


def main():
    runs = json.loads(RUNS.read_text()) if RUNS.exists() else {}
    for name, way in WAYS.items():
        if name not in runs:
            runs[name] = run_way(*way)
            RUNS.write_text(json.dumps(runs, indent=1) + "\n")
    plain = {bits: np.array(losses) for bits, losses in runs["Plain training"]["test"].items()}
    print("| Way | Exact | 4 bits | 3 bits | 2 bits | Gone at 3 bits | Gone at 2 bits |")
    for name, run in runs.items():
        cells = [f"{np.mean(v):.3f} ± {np.std(v, ddof=1):.3f}" for v in run["test"].values()]
        for bits in "32" if name != "Plain training" else ():
            gone = (plain[bits] - run["test"][bits]) / (plain[bits] - plain[str(EXACT)])
            cells.append(interval(100 * gone))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
