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
    from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback as WeightNoiseCallback
    from lightning_sdr.dropout import DataDependentDropout as DataDependentDropout
    from lightning_sdr.dropout import EvolutionalDropout as EvolutionalDropout
    from lightning_sdr.dropout import MultinomialDropout as MultinomialDropout
    from lightning_sdr.dropout import dropout_regularizer as dropout_regularizer
    from lightning_sdr.dropout import dropout_second_moment as dropout_second_moment
    from lightning_sdr.dropout import inject_evolutional_dropout as inject_evolutional_dropout
    from lightning_sdr.formats.pretrained import save_pretrained as save_pretrained
    from lightning_sdr.formats.torchao import to_torchao as to_torchao
    from lightning_sdr.noise import WeightNoise as WeightNoise
    from lightning_sdr.noise.batch_norm import refresh_batch_norm as refresh_batch_norm
    from lightning_sdr.noise.context import WeightContext as WeightContext
    from lightning_sdr.noise.deploy import round_as_trained as round_as_trained
    from lightning_sdr.noise.deploy import round_weights as round_weights
    from lightning_sdr.noise.rules.absolute import AbsoluteNoise as AbsoluteNoise
    from lightning_sdr.noise.rules.analog import AnalogNoise as AnalogNoise
    from lightning_sdr.noise.rules.base import NoiseRule as NoiseRule
    from lightning_sdr.noise.rules.delta import DeltaRule as DeltaRule
    from lightning_sdr.noise.rules.relative import RelativeNoise as RelativeNoise
    from lightning_sdr.noise.rules.rounding import Rounding as Rounding
else:
    from lightning_sdr._lazy import lazy_exports

    __all__, __getattr__, __dir__ = lazy_exports(__name__)
