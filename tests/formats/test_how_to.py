"""docs/low-bit.md, run on tiny models up to each runtime."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("compressed_tensors")

import gguf
from transformers import AutoModel, AutoModelForCausalLM

from lightning_sdr.cli import main
from tests.cli.commands import QUIET, write_photos
from tests.formats.support import Q4_0, assert_same, output, rounded_copy, save_with_tokenizer, tiny
from tests.manual_support import blocks, commands

PAGE = "low-bit.md"


def block(containing, language="python"):
    (found,) = (text for text in blocks(PAGE, language) if containing in text)
    return found


@pytest.fixture
def page():
    """The page's variables after its training. A folder stands for the model's name."""
    save_with_tokenizer(tiny(tie_word_embeddings=True), "HuggingFaceTB/SmolLM2-135M")
    Path("train.txt").write_text("Few bits are enough. " * 50)
    exec(block("class FineTuner"), names := {})
    names["expected"] = rounded_copy(names["model"].network, Q4_0, include="*.layers.*")
    return names


def test_the_readers_own_module_runs_in_onnx_runtime():
    bert = tiny("bert", AutoModel, max_position_embeddings=64, initializer_range=0.05)
    save_with_tokenizer(bert, "sentence-transformers/all-MiniLM-L6-v2")
    Path("train.tsv").write_text("1\tFew bits are enough.\n0\tIt is slow.\n" * 20)
    exec(block("class Classifier"), names := {})
    exec(block('"classifier.onnx", example'), names)
    exec(block('Session("classifier.onnx")'), names)
    model, inputs = names["model"].eval(), names["inputs"]
    expected = model(*(torch.from_numpy(inputs[key]) for key in ("input_ids", "attention_mask")))
    torch.testing.assert_close(torch.from_numpy(names["logits"]), expected)
    assert Path("classifier.onnx").stat().st_size < 2 * bert.num_parameters()

    exec(block("int8_activations"), names)
    assert 0 < names["report"].difference < 0.05


def test_transformers_runs_the_trained_values(page):
    exec(block('"small"'), page)
    assert_same(output(page["small"]), output(page["expected"]))
    original = tiny(tie_word_embeddings=True)
    assert not torch.equal(
        output(page["small"]), output(rounded_copy(original, Q4_0, include="*.layers.*"))
    )
    sizes = [Path(name, "model.safetensors").stat().st_size for name in ("small", page["name"])]
    assert sizes[0] < sizes[1] / 3


def test_the_floats_for_llama_cpp_are_the_trained_values(page):
    exec(block('"rounded"'), page)
    loaded = AutoModelForCausalLM.from_pretrained("rounded")
    assert_same(loaded.state_dict(), page["expected"].state_dict())


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("llama-quantize") and os.getenv("LLAMA_CPP")),
    reason="needs llama.cpp's programs on PATH, and its repository's folder in LLAMA_CPP",
)
def test_llama_cpps_own_tools_keep_every_trained_tensor(page):
    import sentencepiece

    exec(block('"rounded"'), page)
    # The converter knows published tokenizers by a hash, and any of SentencePiece's.
    sentencepiece.SentencePieceTrainer.train(
        input="train.txt", model_prefix="rounded/tokenizer", model_type="char", minloglevel=2
    )
    Path("llama.cpp").symlink_to(os.environ["LLAMA_CPP"])
    for line in block("llama-quantize", "sh").splitlines():
        words = [sys.executable if word == "python" else word for word in shlex.split(line)]
        subprocess.run(words, check=True)

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader("small.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    trained = {n: w.numpy() for n, w in page["expected"].state_dict().items() if "_proj" in n}
    assert len(trained) == 7
    for name, weight in trained.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves the halves of each head.
            weight = weight.reshape(2, 2, 16, 64).swapaxes(1, 2).reshape(64, 64)
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        assert tensor.tensor_type == gguf.GGMLQuantizationType.Q4_0
        assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), weight)


@pytest.mark.slow
def test_onnx_runtime_runs_the_exported_integers():
    write_photos()
    fit, export = commands(PAGE)
    small = "--model.backbone test_resnet.r160_in1k --model.weights false --data.image_size 224"
    main([*fit, *f"{small} {QUIET} --trainer.max_epochs 1".split()])
    main(export)
    exec(block('"small.onnx"'), names := {})
    assert names["probabilities"].sum() == pytest.approx(1)
    floats = torch.load(Path(export[1], "checkpoints/last.ckpt"))["state_dict"].values()
    assert Path("small.onnx").stat().st_size < sum(tensor.nbytes for tensor in floats) / 4


def test_the_lora_folder_is_the_rounded_merge(page):
    exec(block("merge_lora"), page)
    expected = rounded_copy(page["adapted"].merge_and_unload(), Q4_0, include="*.layers.*")
    assert_same(output(AutoModelForCausalLM.from_pretrained("merged")), output(expected))
