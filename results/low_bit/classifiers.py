"""MiniLM-L6 as a classifier of TREC's questions and SST-2's sentences, for onnx_table.py."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from benchmarks.bench_onnx import (
    DYNAMIC,
    N_BITS,
    STOCK,
    TEXT_SHAPES,
    Inputs,
    TextClassifier,
    text,
    text_rivals,
)
from lightning_sdr import round_weights, to_onnx
from results.low_bit.hugging_face import EAGER, HuggingFaceTask
from results.low_bit.onnx_study import OnnxStudy
from results.low_bit.sentences import (
    SST2_EPOCH,
    TREC_EPOCH,
    Batch,
    Lines,
    batched,
    shuffled,
    sst2,
    trec,
)
from results.low_bit.task import Method, Step, ours

CLIP = 2.5
TIMED_TOKENS = {1: 16, 8: 64}


def inputs(batch: Batch) -> Inputs:
    return batch["input_ids"], batch["attention_mask"]


@torch.no_grad()
def clip(model: nn.Module, bits: int) -> None:
    """At 2 bits, a channel's largest weight would otherwise round most of the others to 0."""
    for weight in model.parameters():
        if bits == 2 and weight.dim() > 1:
            limit = CLIP * weight.square().mean(1, keepdim=True).sqrt()
            weight.clamp_(-limit, limit)


class Classifier(HuggingFaceTask, OnnxStudy):
    part, group_size, first_rate = "", None, 1e-4
    rates: ClassVar = {None: (5e-5, 1.5e-4), 4: (5e-5, 1.5e-4), 2: (1.5e-4, 4.5e-4)}
    rivals, widths = (STOCK, DYNAMIC, N_BITS), (4, 2)

    read: Callable[[], Lines]
    classes: int

    @cached_property
    def splits(self) -> dict[str, list[Batch]]:
        """Test texts go one at a time, since int8 inputs depend on the rest of their batch."""
        return {
            split: batched(lines, 1) if split == "test" else batched(lines)
            for split, lines in self.read().items()
        }

    def new_model(self) -> nn.Module:
        model = TextClassifier(self.classes, **EAGER)
        # They are half of the weights, and training them would double a rounded step's time.
        model.network.get_input_embeddings().requires_grad_(False)
        return model

    def method(self, bits: int) -> Method:
        def prepare(model: nn.Module, *run: Any) -> AbstractContextManager[Step]:
            clip(model, bits)
            # Once, where `frozen=True` would do it at every step.
            round_weights(model.network.get_input_embeddings(), self.rule(bits))
            return ours(self.rule(bits))(model, *run)

        return prepare

    def batches(self, seed: int) -> Iterator[Batch]:
        return shuffled(self.splits["train"], seed)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(model(*inputs(batch)), batch["labels"])

    def score(self, model: nn.Module, split: str) -> float:
        wrong = torch.cat([model(*inputs(b)).argmax(1) != b["labels"] for b in self.splits[split]])
        return 100 * int(wrong.sum()) / len(wrong)

    def finished(self, bits: int | None, seed: int) -> nn.Module:
        """Return the tuned model with the attention that transformers has by default."""
        model = TextClassifier(self.classes)
        model.load_state_dict(self.tuned(self.arm(bits), seed).state_dict())
        return model.eval()

    def write_rivals(self, files: Mapping[str, Path], seed: int) -> None:
        text_rivals(self.finished(None, seed), files)

    def write_ours(self, file: Path, bits: int, trained: bool, seed: int) -> None:
        model, rule = self.finished(bits if trained else None, seed), self.rule(bits)
        if not trained:
            clip(model, bits)
        to_onnx(model, rule, file, text(2, 16), int8_activations=True, dynamic_shapes=TEXT_SHAPES)

    def test_batches(self) -> Iterator[tuple[Inputs, Tensor]]:
        return ((inputs(batch), batch["labels"]) for batch in self.splits["test"])

    def timed_inputs(self, batch: int) -> Inputs:
        return text(batch, TIMED_TOKENS[batch])


class Trec(Classifier):
    name, read, classes = "trec", staticmethod(trec), 6
    first_steps, further_steps = TREC_EPOCH, 3 * TREC_EPOCH


class Sst2(Classifier):
    name, read, classes = "sst2", staticmethod(sst2), 2
    first_steps, further_steps = SST2_EPOCH, 2 * SST2_EPOCH
