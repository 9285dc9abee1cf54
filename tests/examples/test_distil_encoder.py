import random
from pathlib import Path

import pytest
import torch

pytest.importorskip("compressed_tensors")

from transformers import AutoModel, AutoTokenizer

from examples import distil_encoder
from tests.formats.support import Q4_0, rounded_copy, save_with_tokenizer, tiny


@pytest.mark.slow
def test_the_saved_encoder_is_small_and_nearer_its_original_than_plain_rounding():
    original = tiny("bert", AutoModel, initializer_range=0.1)
    save_with_tokenizer(original, "original")
    draw = random.Random(0)
    lines = ["".join(draw.choices("abcdefgh ", k=draw.randint(8, 20))) for _ in range(1664)]
    Path("sentences.txt").write_text("\n".join(lines[64:]))
    distil_encoder.main(
        ["sentences.txt", "small", "--model", "original", "--learning-rate", "5e-4"]
    )

    unseen = AutoTokenizer.from_pretrained("small")(lines[:64], padding=True, return_tensors="pt")
    target = distil_encoder.embed(original, unseen)
    plain, trained = (
        torch.dist(distil_encoder.embed(model, unseen), target).square()
        for model in (rounded_copy(original, Q4_0), AutoModel.from_pretrained("small"))
    )
    assert trained < plain / 2
    sizes = [Path(name, "model.safetensors").stat().st_size for name in ("small", "original")]
    assert sizes[0] < sizes[1] / 3
