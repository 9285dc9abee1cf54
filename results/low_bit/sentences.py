"""SST-2's sentences, tokenised for MiniLM-L6."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, EPOCH = 32, 217
FILES = {"train": "train", "validation": "dev", "test": "test"}
Batch = dict[str, Tensor]


def sentence_batches() -> dict[str, list[Batch]]:
    """Batches of sentences of like length, which need little padding."""
    tokenize, splits = AutoTokenizer.from_pretrained(MODEL), {}
    for split, suffix in FILES.items():
        lines = Path(f"data/sst2/stsa.binary.{suffix}").read_text("utf-8").splitlines()
        lines.sort(key=lambda line: len(tokenize(line[2:]).input_ids))
        parts = [lines[at : at + BATCH] for at in range(0, len(lines), BATCH)]
        splits[split] = [
            {
                **tokenize([line[2:] for line in part], padding=True, return_tensors="pt"),
                "labels": torch.tensor([int(line[0]) for line in part]),
            }
            for part in parts
        ]
    return splits


def shuffled(batches: list[Batch], seed: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from (batches[at] for at in torch.randperm(len(batches), generator=generator))
