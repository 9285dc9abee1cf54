"""The code on the how-to pages runs, and does what the pages say."""

import re
from pathlib import Path

import torch

from tests.callbacks.sdr_support import Probe, fit, standstill

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)


def test_a_trained_model_becomes_a_three_bit_file():
    names = {}
    for block in blocks("low-bit.md"):
        exec(block, names)
    assert names["accuracy"] > 0.9
    weights = sum(parameter.numel() for parameter in names["model"].parameters())
    # Three bits a weight, one more for each group's float32 scale, and the biases.
    assert 8 * Path("model-3bit.pt.xz").stat().st_size / weights < 4.5
    images = torch.randn(5, 1, 8, 8)
    assert torch.equal(names["small"].eval()(images), names["model"].eval()(images))


def test_the_rules_on_the_page_train():
    names = {}
    for block in blocks("own-rule.md"):
        exec(block, names)
        module = Probe(standstill)
        fit(module, names["callback"])
        assert all(module.drew_noise())
        module.assert_unmoved()
