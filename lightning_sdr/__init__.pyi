from . import data as data
from . import experiments as experiments
from . import models as models
from .callbacks.evolutional_dropout import (
    EvolutionalDropoutCallback as EvolutionalDropoutCallback,
)
from .callbacks.stochastic_delta_rule import (
    StochasticDeltaRule as StochasticDeltaRule,
)
from .callbacks.weight_noise import WeightNoiseCallback as WeightNoiseCallback
from .dropout import DataDependentDropout as DataDependentDropout
from .dropout import EvolutionalDropout as EvolutionalDropout
from .dropout import MultinomialDropout as MultinomialDropout
from .dropout import dropout_regularizer as dropout_regularizer
from .dropout import dropout_second_moment as dropout_second_moment
from .dropout import inject_evolutional_dropout as inject_evolutional_dropout
from .formats.floats import round_as_trained as round_as_trained
from .formats.floats import round_weights as round_weights
from .formats.onnx import to_onnx as to_onnx
from .formats.pretrained import save_pretrained as save_pretrained
from .formats.torchao import to_torchao as to_torchao
from .noise import WeightNoise as WeightNoise
from .noise.batch_norm.refresh import refresh_batch_norm as refresh_batch_norm
from .noise.context import WeightContext as WeightContext
from .noise.rules.absolute import AbsoluteNoise as AbsoluteNoise
from .noise.rules.analog import AnalogNoise as AnalogNoise
from .noise.rules.base import NoiseRule as NoiseRule
from .noise.rules.delta import DeltaRule as DeltaRule
from .noise.rules.relative import RelativeNoise as RelativeNoise
from .noise.rules.rounding import Rounding as Rounding
