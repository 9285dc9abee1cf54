"""The kernels compile for an A100 and an H100, and ordinary models are theirs throughout."""

import re

import pytest
import torch
from torch import nn

from lightning_sdr import Rounding, WeightNoise
from lightning_sdr.models import LitDenseNet
from lightning_sdr.noise.kernels import fitting_variant
from lightning_sdr.noise.kernels.geometry import MOST_WEIGHTS
from tests.kernels import compiled_for, for_gpus
from tests.noise.kernel_support import DTYPES, RULES, Conv1D, small

READ_ONLY = (
    "measure",
    "sum_parts",
    "find_changes",
    "inspect_gradients",
    "measure_steps",
    "sum_steps",
)
# Adding 1.5 × 2²³ rounds to a whole number, and adding 0 turns −0 into 0.
KEPT_SUMS = {"torchao": "0f4B400000", "signed": "0f00000000"}


def weights_of(model, rule):
    (engine := WeightNoise(model, rule=rule)._step.engine).refresh()
    return engine.weights


def compiled_step(rule, dtype, capability):
    from lightning_sdr.noise.kernels.bank import FusedBank

    model = small("cpu").to(dtype)
    model.append(torch.ones(9000, dtype=dtype))
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    weights = weights_of(model, rule)
    bank = FusedBank(variant := fitting_variant(weights[0]), weights)
    with compiled_for(capability) as compiled:
        bank.draw()
        bank.changed()
        bank.restore()
        if variant.updates:
            bank.update(1.0, bank.gradient_size())
            bank.measure_step()
        if variant.scale_gradient:
            bank.correct_gradient()
        if variant.clip:
            bank.after_step()
    return compiled


@for_gpus
@pytest.mark.parametrize("name", RULES)
def test_a_step_compiles_to_vector_accesses_and_plain_arithmetic(name, capability):
    dtype = DTYPES[(list(RULES).index(name) + capability // 10) % 3]
    for kernel in compiled_step(RULES[name], dtype, capability):
        ptx = kernel.asm["ptx"]
        assert f".target sm_{capability}" in ptx
        assert kernel.metadata.shared <= 16 * 1024
        assert "ld.global.v4.b32" in ptx or kernel.name == "sum_steps", kernel.name
        if kernel.name not in READ_ONLY:
            assert "st.global.v4.b32" in ptx, kernel.name
        assert not re.search(r"\b(atom|red)\.", ptx), "the order of atomics changes"
        assert not re.search(r"\bfma\.\w+\.f32|\b(div|mul|add)\.\S*ftz", ptx), "torch's last bit"
        if kernel.name in ("keep_and_draw", "restore") and name in KEPT_SUMS:
            assert re.search(rf"add\.rn\.f32.*{KEPT_SUMS[name]}", ptx), "optimised away"


@pytest.mark.compiled_for_gpus
@pytest.mark.parametrize("name", KEPT_SUMS)
def test_no_product_that_decides_a_level_can_be_fused_into_a_sum(name):
    """On Blackwell, ptxas fuses the two whatever it is told. Only a sum with 0 is harmless."""
    ptx = compiled_step(RULES[name], torch.float32, 90)[1].asm["ptx"]
    products = set(re.findall(r"mul\.rn\.f32\s+(%\w+)", ptx))
    sums = re.findall(r"(?:add|sub)\.rn\.f32\s+%\w+, (\S+), (\S+);", ptx)
    assert products
    assert sums
    assert not [pair for pair in sums if products & set(pair) and "0f00000000" not in pair]


def on_meta(*shapes, rule):
    return weights_of(nn.ParameterList(torch.empty(shape, device="meta") for shape in shapes), rule)


@pytest.mark.compiled_for_gpus
def test_more_than_two_to_the_31_weights_fit_the_tables(monkeypatch):
    from lightning_sdr.noise.kernels import blocks, tables

    weights = on_meta(*[(2, MOST_WEIGHTS // 2)] * 3, rule=RULES["relative"])
    each = MOST_WEIGHTS // tables.BLOCK
    monkeypatch.setattr(tables, "upload", lambda values, *_: values)
    rows = tables.Tables(fitting_variant(weights[0]), weights).rows
    assert rows.shape == (3, blocks.WIDTH.value)
    assert 0 <= rows.min() <= rows.max() < 2**31
    assert rows[:, blocks.FIRST_BLOCK.value].tolist() == [0, each, 2 * each]
    parts, length = rows[0, [blocks.PARTS.value, blocks.PART_LENGTH.value]]
    assert parts <= blocks.MOST_PARTS.value
    assert (parts - 1) * length < MOST_WEIGHTS <= parts * length


def test_one_tensor_of_more_is_left_to_the_plain_form():
    assert fitting_variant(*on_meta((2**16, 2**15), rule=RULES["relative"])) is None


@pytest.mark.parametrize("rule", [RULES["absolute"], RULES["analog"], Rounding(4)], ids=repr)
def test_ordinary_layers_are_fused(rule):
    with torch.device("meta"):
        last = nn.Sequential(
            nn.Conv2d(3, 64, 7), nn.Conv2d(64, 256, 1), nn.Conv2d(8, 8, 3, groups=8)
        )
        text = nn.Embedding(30522, 768), nn.Linear(768, 3072), Conv1D(768, 2304)
        model = nn.Sequential(LitDenseNet(10), last.to(memory_format=torch.channels_last), *text)
    assert all(map(fitting_variant, weights_of(model, rule)))
