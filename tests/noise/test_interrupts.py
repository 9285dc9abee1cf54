"""An interrupt at any line of a step leaves the exact weights."""

import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_sdr import AbsoluteNoise, Rounding, WeightNoise, noise
from tests.helpers import assert_same, snapshot

ENGINE = str(Path(noise.__file__).parent)
# Python cannot protect the first lines of a `finally` block. In a fit, the callback ends the batch
# once more after an exception.
UNPROTECTED = ("sampled", "end_batch", "holding", "_unshipped")


def interrupt_at(number):
    lines = count()

    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(ENGINE):
            return None
        if event == "line" and code.co_name not in UNPROTECTED and next(lines) == number:
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.mark.parametrize("rule", [AbsoluteNoise(0.3), Rounding(2)], ids=repr)
def test_at_every_line(rule):
    model = nn.ParameterList([torch.randn(4, 4), torch.randn(2, 4)])
    weight_noise = WeightNoise(model, rule=rule)
    for number in count():
        for weight in model:
            weight.data += 1 / 64  # So that a μ from an earlier step is of no use.
        means = snapshot(model.named_parameters())
        sys.settrace(interrupt_at(number))
        try:
            with weight_noise.sampled(), weight_noise.exact():
                model.state_dict()
        except KeyboardInterrupt:
            continue
        else:
            break
        finally:
            sys.settrace(None)
            assert_same(model.named_parameters(), means)
            assert not weight_noise._step.engine.held
    assert number > 300
