"""SmolLM2-135M on WikiText-2, against AutoRound: python -m results.low_bit.smollm"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from results.low_bit.hugging_face import EAGER, HuggingFaceTask
from results.low_bit.ledger import SEEDS, Figures, megabytes
from results.low_bit.task import PLAIN, Arm

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONTEXT, VALIDATION_ROWS, TEST_ROWS = 256, 16, 48


class WikiText(HuggingFaceTask):
    name, part = "smollm", "model.layers"
    further_steps, batch_size = 64, 2
    rates: ClassVar = {
        None: (1e-4, 3e-4, 9e-4),
        4: (1e-4, 3e-4, 9e-4),
        3: (1.7e-4, 5e-4, 1.5e-3),
        2: (3.3e-4, 1e-3, 3e-3),
    }

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(MODEL)

    @cached_property
    def splits(self) -> dict[str, Tensor]:
        """Rows of tokens, evenly spaced. The validation file gives the training text too."""

        def rows(file: str) -> Tensor:
            text = Path(f"data/wikitext-2/{file}.txt").read_text("utf-8")
            return torch.tensor(self.tokenizer(text).input_ids).unfold(0, CONTEXT, CONTEXT)

        def spaced(rows: Tensor, count: int) -> Tensor:
            return rows[:: len(rows) // count][:count]

        known = rows("valid")
        train, validation = known.tensor_split([len(known) * 8 // 10])
        return {
            "train": spaced(train, self.further_steps * self.batch_size),
            "validation": spaced(validation, VALIDATION_ROWS),
            "test": spaced(rows("test"), TEST_ROWS),
        }

    def new_model(self) -> nn.Module:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **EAGER)
        model.model.embed_tokens.requires_grad_(False)
        return model

    def batches(self, seed: int) -> Iterator[Tensor]:
        rows = self.splits["train"]
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        return iter(rows[order].split(self.batch_size))

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return model(batch, labels=batch, use_cache=False).loss

    def score(self, model: nn.Module, split: str) -> float:
        losses = [self.loss(model, rows).item() for rows in self.splits[split].split(2)]
        return math.exp(sum(losses) / len(losses))

    def auto_rounded(self, bits: int, seed: int) -> Path:
        from auto_round import AutoRound

        folder = self.ledger.place("AutoRound", bits, seed)
        if not folder.exists():
            tuner = AutoRound(
                self.tuned(self.arm(None), seed),
                self.tokenizer,
                scheme=f"W{bits}A16",
                group_size=self.group_size,
                dataset=list(self.splits["train"].split(self.batch_size)),
                nsamples=len(self.splits["train"]),
                seqlen=CONTEXT,
                batch_size=self.batch_size,
                iters=self.further_steps,
                seed=seed,
                device_map="cpu",
                enable_torch_compile=False,
            )
            tuner.quantize_and_save(str(folder), format="auto_round")
        return next(folder.rglob("config.json")).parent

    @torch.no_grad()
    def loaded_figures(self, folder: Path) -> Figures:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **EAGER)
        size = megabytes(*folder.glob("*.safetensors"))
        return {"perplexity": self.score(model, "test"), "megabytes": size}

    def test_unrounded(self, seed: int) -> None:
        def figures() -> Figures:
            with self.saved(self.tuned(self.arm(None), seed).bfloat16(), None) as folder:
                return self.loaded_figures(folder)

        self.ledger.test(f"{PLAIN}, bfloat16", seed, figures)

    def test_ours(self, bits: int, seed: int) -> None:
        def figures() -> Figures:
            model = self.tuned(self.arm(bits), seed)
            # Frozen, so this loses nothing; AutoRound stores them in bfloat16 too.
            model.model.embed_tokens.bfloat16()
            with self.saved(model, self.rule(bits)) as folder:
                return self.loaded_figures(folder)

        self.ledger.test(self.arm(bits).name, seed, figures)

    def test_auto_round(self, bits: int, seed: int) -> None:
        self.ledger.test(
            f"AutoRound, {bits} bits, {self.further_steps} iterations",
            seed,
            lambda: self.loaded_figures(self.auto_rounded(bits, seed)),
        )

    def test(self, seed: int, widths: Sequence[int]) -> None:
        self.test_unrounded(seed)
        for bits in widths:
            self.test_ours(bits, seed)
            self.test_auto_round(bits, seed)


class LongerWikiText(WikiText):
    """Six times the text, at the rates that the short runs chose."""

    name = "smollm_longer"
    further_steps, batch_size = 200, 4

    def chosen(self, arm: Arm) -> str:
        return WikiText().chosen(arm)


if __name__ == "__main__":
    short, longer = WikiText(), LongerWikiText()
    for seed in SEEDS[:2]:
        short.test(seed, (4, 3, 2))
    longer.test(SEEDS[0], (4, 2))
    for task in short, longer:
        task.ledger.print_table("perplexity", "megabytes")
