"""Multinomial dropout (Li, Gong and Yang, 2016) in plain PyTorch."""

from lightning_sdr.dropout.layers import (
    DataDependentDropout,
    EvolutionalDropout,
    MultinomialDropout,
)
from lightning_sdr.dropout.surgery import inject_evolutional_dropout
from lightning_sdr.dropout.theory import dropout_regularizer, dropout_second_moment

__all__ = [
    "DataDependentDropout",
    "EvolutionalDropout",
    "MultinomialDropout",
    "dropout_regularizer",
    "dropout_second_moment",
    "inject_evolutional_dropout",
]
