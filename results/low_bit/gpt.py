"""A character-level GPT on Tiny Shakespeare: python -m results.low_bit.gpt"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from results.low_bit.rounding import TorchaoTask, diffq, torchao_qat

WIDTH, CONTEXT, BATCH, GROUP = 64, 64, 32, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        hidden = (nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *hidden)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(characters, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        head = (nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))
        self.body = nn.Sequential(Block(), Block(), Block(), *head)

    def forward(self, rows: Tensor) -> Tensor:
        return self.body(self.tokens(rows) + self.places)


class Shakespeare(TorchaoTask):
    name, part, group_size = "gpt", "body", GROUP
    first_steps, first_rate = 3000, 1e-2
    further_steps, rates = 300, (1e-3, 3e-3, 1e-2)

    @cached_property
    def splits(self) -> dict[str, Tensor]:
        _, codes = np.unique(np.fromfile("data/tinyshakespeare.txt", np.uint8), return_inverse=True)
        parts = torch.tensor(codes).tensor_split([len(codes) * 90 // 100, len(codes) * 95 // 100])
        return dict(zip(("train", "validation", "test"), parts, strict=True))

    def new_model(self) -> nn.Module:
        return Gpt(int(self.splits["train"].max()) + 1)

    def batches(self, seed: int) -> Iterator[Tensor]:
        rows = self.splits["train"].unfold(0, CONTEXT + 1, 1)
        generator = torch.Generator().manual_seed(seed)
        while True:
            yield rows[torch.randint(len(rows), (BATCH,), generator=generator)]

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        logits = model(batch[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def score(self, model: nn.Module, split: str) -> float:
        rows = self.splits[split].unfold(0, CONTEXT + 1, CONTEXT)
        total = sum(self.loss(model, some).item() * len(some) for some in rows.split(BATCH))
        return total / len(rows)


if __name__ == "__main__":
    task = Shakespeare()
    arms = list(task.arms(False, True))
    for bits in (2, 3):
        arms.append(task.arm(f"torchao's QAT, {bits} bits", torchao_qat(bits, GROUP), bits))
        arms.append(task.arm(f"diffq, {bits} bits", diffq(bits), bits))
    task.compare(arms, digits=3)
