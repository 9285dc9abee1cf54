"""How many operations the torch form launches in a step, for models of 10 and 100 layers.

Meta tensors take an accelerator's path through the code, so this needs no GPU.
"""

from collections.abc import Iterator

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import Row
from lightning_sdr import AbsoluteNoise, AnalogNoise, RelativeNoise, Rounding, WeightNoise

SHAPES = [(32, 32), (64, 32), (96, 16), (128, 8), (160, 4)]
WAYS = {
    "SDR": {},
    "`noise_ratio`": {"noise_ratio": 0.2},
    "`AbsoluteNoise`": {"rule": AbsoluteNoise(0.01)},
    "`RelativeNoise`": {"rule": RelativeNoise(0.1)},
    "`RelativeNoise` by channel": {"rule": RelativeNoise(0.1, per="channel")},
    "`AnalogNoise`": {"rule": AnalogNoise(0.1)},
    "`AnalogNoise` with `clip`": {"rule": AnalogNoise(0.1, clip=2.5)},
} | {
    f"`Rounding`, {grid}, groups of {size or 'all'}{', `scale_gradient`' * scaled}": {
        "rule": Rounding(4, group_size=size, grid=grid, scale_gradient=scaled)
    }
    for grid in ("torchao", "signed")
    for size in (32, None)
    for scaled in (False, True)
}


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "empty" not in function.__name__
        return function(*args, **kwargs or {})


def five_shapes(layers: int, device: str) -> nn.Module:
    model = nn.Sequential(*(nn.Linear(*SHAPES[n % 5], device=device) for n in range(layers)))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model


def step(noise: WeightNoise, grad_scale: float | torch.Tensor = 1.0) -> None:
    with noise.sampled():
        pass
    noise.update(grad_scale=grad_scale)
    noise.after_step()


def run(device: torch.device) -> Iterator[Row]:
    for name, options in WAYS.items():
        counts = []
        for layers in (10, 100):
            step(noise := WeightNoise(five_shapes(layers, "meta"), **options))
            with _Counter() as counter:
                step(noise)
            counts.append(str(counter.count))
        yield Row(f"Operations at 10 and 100 layers, {name}", " and ".join(counts), "≤ 80")
