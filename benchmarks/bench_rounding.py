"""A training step at rounded weights, beside torchao's quantisation-aware training."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import nn
from torchao.quantization import quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

from benchmarks.bench_sdr import peak_bytes
from benchmarks.harness import Row, interleave, ratio
from benchmarks.minilm import MiniLm, tokens
from lightning_sdr import Rounding, WeightNoise

WAYS = {
    "plain": None,
    "torchao's QAT": "torchao",
    "`Rounding`": Rounding(2, group_size=32),
    "`Rounding` with `scale_gradient`": Rounding(2, group_size=32, scale_gradient=True),
    "the signed grid": Rounding(2, group_size=32, grid="signed"),
    "that and `scale_gradient`": Rounding(2, group_size=32, grid="signed", scale_gradient=True),
}


def make_step(way: Rounding | str | None, device: torch.device) -> Callable[[], None]:
    """Both methods round the encoder's linear layers."""
    model, noise = MiniLm().to(device), None
    encoder = model.bert.bert.encoder
    if isinstance(way, Rounding):
        noise = WeightNoise(encoder, rule=way)
    elif way:
        grid = IntxFakeQuantizeConfig(torch.int2, group_size=32)
        quantize_(encoder, QATConfig(weight_config=grid, step="prepare"))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    inputs, labels = tokens(16, 24).to(device), torch.randint(2, (16,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        with noise.sampled() if noise else nullcontext():
            nn.functional.cross_entropy(model(inputs), labels).backward()
        if noise:
            noise.update()
        optimizer.step()

    return step


def run(device: torch.device) -> Iterator[Row]:
    steps = {name: make_step(way, device) for name, way in WAYS.items()}
    times = interleave(steps, device, rounds=15)
    for name in list(WAYS)[1:]:
        what = f"MiniLM's step at batch 16 of 24 tokens, with {name}"
        yield Row(what, ratio(times[name], times["plain"]))
    del steps
    for name, way in WAYS.items():

        def two_steps(way: Rounding | str | None = way) -> None:
            step = make_step(way, device)
            step()
            step()

        yield Row(f"Peak memory, {name}", f"{peak_bytes(two_steps, device) / 1e6:.0f} MB")
