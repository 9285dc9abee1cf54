"""aihwkit-lightning's hardware-aware training, with the settings that match `AnalogNoise`."""

from aihwkit_lightning.nn import AnalogConv2d, AnalogLinear
from aihwkit_lightning.simulator.configs import (
    TorchInferenceRPUConfig,
    WeightClipType,
    WeightNoiseInjectionType,
)
from torch import nn
from torch.optim import Optimizer

_ANALOG = {nn.Conv2d: AnalogConv2d, nn.Linear: AnalogLinear}


def make_analog(model: nn.Module, optimizer: Optimizer, ratio: float) -> None:
    """Swap in its layers around the same parameters, and clip as its optimiser wrapper does."""
    config = TorchInferenceRPUConfig()
    config.modifier.noise_type = WeightNoiseInjectionType.ADD_NORMAL_PER_CHANNEL
    config.modifier.std_dev = ratio
    config.clip.type, config.clip.sigma = WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL, 2.5
    for path, layer in list(model.named_modules()):
        if type(layer) in _ANALOG:
            analog = _ANALOG[type(layer)].from_digital(layer, config)
            analog.weight, analog.bias = layer.weight, layer.bias
            model.set_submodule(path, analog)
            optimizer.register_step_post_hook(lambda *_, own=analog: own.clip_weights())
