"""Assigning to an argument after construction either works wholly or is refused."""

import inspect

import pytest
import torch
from torch import nn

from lightning_sdr import (
    AbsoluteNoise,
    AnalogNoise,
    DeltaRule,
    RelativeNoise,
    Rounding,
    StochasticDeltaRule,
    WeightNoise,
    WeightNoiseCallback,
)
from lightning_sdr.integrations.transformers import WeightNoiseCallback as HfCallback
from tests.callbacks.sdr_support import Probe, fit
from tests.helpers import assert_same

# What makes each object, and new values for the arguments that may change.
KINDS = {
    StochasticDeltaRule: ((), {"log_histograms": True}),
    WeightNoiseCallback: ((Rounding(8),), {"log_histograms": True}),
    HfCallback: ((Rounding(8),), {}),
    WeightNoise: ((nn.Linear(2, 2),), {}),
    Rounding: ((8,), {}),
    AbsoluteNoise: ((0.1,), {"sigma": 0.2}),
    RelativeNoise: ((0.1,), {"ratio": 0.2}),
    AnalogNoise: ((0.1,), {"ratio": 0.2}),
    DeltaRule: (
        (),
        {
            "beta": 0.2,
            "zeta": 0.3,
            "anneal": "power",
            "anneal_rate": 0.5,
            "early_layer_factor": 0.5,
            "max_ratio": 0.05,
        },
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_cannot_follow_is_refused(kind):
    arguments, free = KINDS[kind]
    made = kind(*arguments)
    for name in inspect.signature(kind).parameters.keys() - free.keys() - {"paper"}:
        with pytest.raises(AttributeError, match=rf"{name} cannot be changed; make a new"):
            setattr(made, name, None)


@pytest.mark.parametrize("kind", [AbsoluteNoise, RelativeNoise, AnalogNoise, DeltaRule])
def test_a_rules_numbers_may_be_changed(kind):
    arguments, free = KINDS[kind]
    assigned, made, same = Probe(), Probe(), Probe()
    callback = WeightNoiseCallback(kind(*arguments), seed=0)
    for name, value in free.items():
        setattr(callback.rule, name, value)
    fit(assigned, callback)
    fit(made, WeightNoiseCallback(kind(**free), seed=0))
    fit(same, WeightNoiseCallback(kind(*arguments), seed=0))
    assert_same(assigned.state_dict(), made.state_dict())
    assert not torch.equal(assigned.net[0].weight, same.net[0].weight)
