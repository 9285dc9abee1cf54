"""SST-2's sentences and TREC's questions, tokenised for MiniLM-L6."""

import random
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, SST2_EPOCH, TREC_EPOCH = 32, 217, 153
Batch = dict[str, Tensor]
# Each line has a digit for its class, a space and a text.
Lines = Mapping[str, list[str]]


def sst2() -> Lines:
    files = {"train": "train", "validation": "dev", "test": "test"}
    return {
        split: Path(f"data/sst2/stsa.binary.{suffix}").read_text("utf-8").splitlines()
        for split, suffix in files.items()
    }


def trec() -> Lines:
    """It has no validation file, so 500 training questions are held out."""
    known, test = (
        Path(f"data/trec/TREC.{split}.all").read_text("latin-1").splitlines()
        for split in ("train", "test")
    )
    # Some questions are there twice, and would be on both sides.
    random.Random(0).shuffle(known := list(dict.fromkeys(known)))
    return {"train": known[500:], "validation": known[:500], "test": test}


def batched(lines: list[str], size: int = BATCH) -> list[Batch]:
    """Batches of texts of like length, which need little padding."""
    tokenize = AutoTokenizer.from_pretrained(MODEL)
    lines = sorted(lines, key=lambda line: len(tokenize(line[2:]).input_ids))
    return [
        {
            **tokenize([line[2:] for line in part], padding=True, return_tensors="pt"),
            "labels": torch.tensor([int(line[0]) for line in part]),
        }
        for part in (lines[at : at + size] for at in range(0, len(lines), size))
    ]


def shuffled(batches: list[Batch], seed: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from (batches[at] for at in torch.randperm(len(batches), generator=generator))
