"""The kernels compile for an A100 and an H100, and ordinary models are theirs throughout."""

import re

import pytest
import torch
from torch import nn

from lightning_sdr import Rounding, WeightNoise
from lightning_sdr.models import LitDenseNet
from lightning_sdr.noise.kernels.geometry import MOST_WEIGHTS, Geometry, geometry_of
from lightning_sdr.noise.kernels.recipes import Recipe, recipe_of
from lightning_sdr.noise.layout import Layout, layout_of
from tests.kernels import compiled_for, for_gpus
from tests.noise.kernel_support import DTYPES, RULES, Conv1D, small

# Adding 1.5 × 2²³ rounds to a whole number, and adding 0 turns −0 into 0.
KEPT_SUMS = {"torchao": "0f4B400000", "signed": "0f00000000"}


def compiled_step(rule, dtype, capability):
    from lightning_sdr.noise.kernels.launcher import Launcher

    engine = WeightNoise(small("cpu").to(dtype), rule=rule)._step.engine
    engine.refresh()
    (bank,), recipe = engine.banks, recipe_of(rule, dtype)
    launcher = Launcher(bank, recipe)
    weights, order = launcher.table_of(bank.parameters), launcher.order()
    with compiled_for(capability) as compiled:
        launcher.keep_and_draw(weights, order)
        launcher.restore(weights, order)
        launcher.changed(weights, order)
        if recipe.updates:
            gradients, overflow = launcher.inspect(weights, bank.kept)
            launcher.update(gradients, 1.0, overflow)
        if recipe.scale_gradient:
            launcher.correct(weights, bank.kept)
        if recipe.clip:
            launcher.clip(weights, 2.0)
    return compiled


@for_gpus
@pytest.mark.parametrize("name", RULES)
def test_a_step_compiles_to_vector_accesses_and_plain_arithmetic(name, capability):
    dtype = DTYPES[(list(RULES).index(name) + capability // 10) % 3]
    for kernel in compiled_step(RULES[name], dtype, capability):
        ptx = kernel.asm["ptx"]
        assert f".target sm_{capability}" in ptx
        assert kernel.metadata.shared <= 16 * 1024
        assert "ld.global.v4.b32" in ptx, kernel.name
        if kernel.name not in ("measure", "sum_parts", "find_changes", "inspect_gradients"):
            assert "st.global.v4.b32" in ptx, kernel.name
        assert not re.search(r"\b(atom|red)\.", ptx), "the order of atomics changes"
        assert not re.search(r"\bfma\.\w+\.f32|\b(div|mul|add)\.\S*ftz", ptx), "torch's last bit"
        if kernel.name in ("keep_and_draw", "restore") and name in KEPT_SUMS:
            assert re.search(rf"add\.rn\.f32.*{KEPT_SUMS[name]}", ptx), "optimised away"


@pytest.mark.compiled_for_gpus
def test_more_than_two_to_the_31_weights_fit_the_tables():
    from lightning_sdr.noise.context import Clock, WeightContext
    from lightning_sdr.noise.kernels import blocks, tables

    kept = [torch.empty(MOST_WEIGHTS, device="meta")] * 3
    contexts = [WeightContext(str(at), kept[0].shape, Clock(0)) for at in range(3)]
    each = MOST_WEIGHTS // tables.BLOCK
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "upload", lambda values, *_: values)
        rows = tables.Tables(Recipe(torch.float32, "rms"), kept, contexts, [Geometry()] * 3).rows
    assert rows.shape == (3, blocks.WIDTH.value)
    assert 0 <= rows.min() <= rows.max() < 2**31
    assert rows[:, blocks.FIRST_BLOCK.value].tolist() == [0, each, 2 * each]
    parts, length = rows[0, [blocks.PARTS.value, blocks.PART_LENGTH.value]]
    assert parts <= blocks.MOST_PARTS.value
    assert (parts - 1) * length < MOST_WEIGHTS <= parts * length


def test_one_tensor_of_more_is_left_to_the_torch_form():
    huge = torch.empty(2**16, 2**15, device="meta")
    assert geometry_of(huge, Layout(), Recipe(torch.float32, "own"), None) is None


@pytest.mark.parametrize("rule", [RULES["delta"], RULES["analog"], Rounding(4)], ids=repr)
def test_ordinary_layers_are_fused(rule):
    with torch.device("meta"):
        last = nn.Sequential(
            nn.Conv2d(3, 64, 7), nn.Conv2d(64, 256, 1), nn.Conv2d(8, 8, 3, groups=8)
        )
        text = nn.Embedding(30522, 768), nn.Linear(768, 3072), Conv1D(768, 2304)
        model = nn.Sequential(LitDenseNet(10), last.to(memory_format=torch.channels_last), *text)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() >= rule.min_dims:
                layout = layout_of(module, name, weight.shape)
                assert geometry_of(weight, layout, recipe_of(rule, weight.dtype), None)
