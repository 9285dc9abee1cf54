"""The stochastic delta rule and evolutional dropout for PyTorch Lightning."""

from lightning_sdr.callbacks.evolutional_dropout import EvolutionalDropoutCallback
from lightning_sdr.callbacks.stochastic_delta_rule import StochasticDeltaRule
from lightning_sdr.dropout import (
    DataDependentDropout,
    EvolutionalDropout,
    MultinomialDropout,
    dropout_regularizer,
    dropout_second_moment,
    inject_evolutional_dropout,
)
from lightning_sdr.sdr import WeightNoise

__all__ = [
    "DataDependentDropout",
    "EvolutionalDropout",
    "EvolutionalDropoutCallback",
    "MultinomialDropout",
    "StochasticDeltaRule",
    "WeightNoise",
    "dropout_regularizer",
    "dropout_second_moment",
    "inject_evolutional_dropout",
]
