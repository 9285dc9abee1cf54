"""The stochastic delta rule and evolutional dropout for PyTorch Lightning."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # The one list of public names. At run time each is imported when it is first used.
    from lightning_sdr.callbacks.evolutional_dropout import (
        EvolutionalDropoutCallback as EvolutionalDropoutCallback,
    )
    from lightning_sdr.callbacks.stochastic_delta_rule import (
        StochasticDeltaRule as StochasticDeltaRule,
    )
    from lightning_sdr.dropout import DataDependentDropout as DataDependentDropout
    from lightning_sdr.dropout import EvolutionalDropout as EvolutionalDropout
    from lightning_sdr.dropout import MultinomialDropout as MultinomialDropout
    from lightning_sdr.dropout import dropout_regularizer as dropout_regularizer
    from lightning_sdr.dropout import dropout_second_moment as dropout_second_moment
    from lightning_sdr.dropout import inject_evolutional_dropout as inject_evolutional_dropout
    from lightning_sdr.sdr import WeightNoise as WeightNoise
else:
    from lightning_sdr._lazy import lazy_exports

    __all__, __getattr__, __dir__ = lazy_exports(__name__)
