"""The fused kernels compile for an A100 and an H100, as a layer launches them."""

import re

import pytest
import torch

from lightning_sdr.dropout import fused
from lightning_sdr.dropout.units import split_axes
from tests.kernels import compiled_for, for_gpus

CASES = {
    "tokens": ((16, 512, 768), None, torch.bfloat16, False),
    "images, channels last": ((100, 168, 32, 32), None, torch.float16, True),
    "channels": ((100, 63, 7, 7), "channel", torch.float32, False),
    # Triton turns an argument that is 1 into a constant, which the interpreter does not.
    "one element, fixed probabilities": ((1, 1), None, torch.float32, False),
}


@for_gpus
@pytest.mark.parametrize("bernoulli", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward_compile(case, bernoulli, capability):
    shape, units, dtype, channels_last = CASES[case]
    x, axes = torch.empty(shape, dtype=dtype, device="meta"), split_axes(shape, units)
    plan = fused._plan(x.shape, axes, channels_last)
    fixed = torch.ones(1, device="meta") if "fixed" in case else None
    with compiled_for(capability) as compiled:
        drawn = fused._draw(x, plan, fixed, max(1, axes.n_units // 2), 0.3 if bernoulli else None)
        fused._times_mask(x, drawn.counts, drawn.scales, drawn.centred, plan)

    assert len(compiled) == 5 - bernoulli - (fixed is not None)
    for kernel in compiled:
        ptx = kernel.asm["ptx"]
        assert f".target sm_{capability}" in ptx
        assert kernel.metadata.shared <= 48 * 1024
        assert not re.search(r"\b(atom|red)\.\S*f32", ptx), "float atomics are not deterministic"
        if kernel.name in ("sum_squares", "apply_counts") and dtype.itemsize == 2:
            assert re.search(r"ld\.global\.v4\.b32", ptx)
