"""The SmolLM2 of smollm.py as a Q4_0 file: python -m results.low_bit.llama_cpp

llama.cpp's programs must be on PATH, and LLAMA_CPP must name the folder of its converter.
"""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from torch import nn

from lightning_sdr import round_weights
from results.low_bit.hugging_face import Bits
from results.low_bit.ledger import SEEDS, Figures, Ledger, megabytes
from results.low_bit.smollm import CONTEXT, WikiText

TEST_ROWS = 96
WINDOWS = ("--ctx-size", CONTEXT, "--batch-size", CONTEXT, "--threads", 1)
task, ledger = WikiText(), Ledger("llama_cpp")


def run(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout + done.stderr


def converted(bits: Bits, seed: int) -> Path:
    if not (file := ledger.place(task.arm(bits).name, seed, "f32.gguf")).exists():
        rule = task.rule(bits) if bits else None
        with task.saved(task.tuned(task.arm(bits), seed), rule, packed=False) as folder:
            task.tokenizer.save_pretrained(folder)
            converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
            run(sys.executable, converter, folder, "--outtype", "f32", "--outfile", file)
    return file


def importance_matrix(seed: int) -> Path:
    text, matrix = ledger.place("train.txt"), ledger.place(seed, "imatrix.gguf")
    if not matrix.exists():
        text.write_text(task.tokenizer.decode(task.splits["train"].flatten()), "utf-8")
        model = converted(None, seed)
        run("llama-imatrix", "-m", model, "-f", text, "-o", matrix, "--no-ppl", *WINDOWS)
    return matrix


def identical_tensors(file: Path, model: nn.Module) -> str:
    """Count the rounded tensors that the file holds bit for bit."""
    names = round_weights(model, task.rule(4), include=f"{task.part}.*")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    count = 0
    for name in names:
        trained = model.get_parameter(name).detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves the halves of each head.
            halves = trained.reshape(-1, 2, model.config.head_dim // 2, trained.shape[1])
            trained = halves.swapaxes(1, 2).reshape(trained.shape)
        tensor = stored[name_map.get_name(name, try_suffixes=[".weight"])]
        count += np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), trained)
    return f"{count} of {len(names)}"


def figures(bits: Bits, kind: str, seed: int) -> Figures:
    file = ledger.place(task.arm(bits).name, seed, f"{kind}.gguf")
    options = ["--pure", "--token-embedding-type", "q8_0"]
    if not bits and kind != "Q8_0":
        options += ["--imatrix", importance_matrix(seed)]
    run("llama-quantize", *options, converted(bits, seed), file, kind, 1)
    text = ("-f", "data/wikitext-2/test.txt", "--chunks", TEST_ROWS)
    report = run("llama-perplexity", "-m", file, *text, *WINDOWS)
    found = {"perplexity": float(re.findall(r"PPL = ([\d.]+)", report)[-1])}
    if bits:
        found["identical"] = identical_tensors(file, task.tuned(task.arm(bits), seed))
    return found | {"megabytes": megabytes(file)}


def test(seed: int) -> None:
    for bits, kind in (4, "Q4_0"), (None, "Q4_0"), (None, "IQ4_NL"), (None, "Q8_0"):
        ledger.test(f"{task.arm(bits).name}, {kind}", seed, partial(figures, bits, kind, seed))


if __name__ == "__main__":
    for seed in SEEDS:
        test(seed)
    ledger.print_table("perplexity", "megabytes")
