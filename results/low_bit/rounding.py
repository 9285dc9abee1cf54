"""Ways to prepare a model for rounding, scored after torchao's own `quantize_`."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

from lightning_sdr import RelativeNoise, Rounding
from results.low_bit import study
from results.low_bit.study import EXACT, PLAIN, Method, Step, Task, Way

_ALL = (EXACT, "4", "3", "2")


def torchao_qat(bits: int, group_size: int) -> Method:
    @contextmanager
    def method(part: nn.Module, *_: object) -> Iterator[Step]:
        grid = IntxFakeQuantizeConfig(getattr(torch, f"int{bits}"), group_size=group_size)
        quantize_(part, QATConfig(weight_config=grid, step="prepare"))
        yield lambda backward: backward()
        quantize_(part, QATConfig(step="convert"))

    return method


def diffq(bits: int) -> Method:
    """Its noise, with the width that it would learn held at `bits`."""

    @contextmanager
    def method(part: nn.Module, optimizer: Optimizer, *_: object) -> Iterator[Step]:
        from diffq import DiffQuantizer

        widths = {"min_bits": bits - 0.01, "init_bits": bits, "max_bits": bits + 0.01}
        quantizer = DiffQuantizer(part, min_size=0.002, group_size=0, **widths)
        quantizer.setup_optimizer(optimizer)
        yield lambda backward: backward()
        quantizer.detach()

    return method


def ways(task: Task, group_size: int | None, scale_gradients: list[bool]) -> dict[str, Way]:
    found = {
        PLAIN: Way(study.at_each_rate(task, study.plain), [EXACT], _ALL),
        "RelativeNoise(0.3)": Way(
            study.at_each_rate(task, study.ours(RelativeNoise(0.3, ramp=0.5))), ["2", "3"], _ALL
        ),
    }
    for bits in (2, 3, (2, 3, 4)):
        for through_scale in scale_gradients:
            rule = Rounding(bits, group_size=group_size, scale_gradient=through_scale)
            name = f"Rounding({bits}{', scale_gradient' * through_scale})"
            found[name] = way_for(task, study.ours(rule), *rule.widths)
    for bits in (2, 3) if group_size else ():
        found[f"torchao's QAT, {bits} bits"] = way_for(task, torchao_qat(bits, group_size), bits)
    return found


def way_for(task: Task, method: Method, *widths: int) -> Way:
    aims = list(map(str, widths))
    return Way(study.at_each_rate(task, method), aims, [EXACT, *aims])


def compare(task: Task, group_size: int | None, chosen: Mapping[str, Way]) -> None:
    def score(model: nn.Module, split: str, bits: str) -> float:
        model = copy.deepcopy(model)
        if bits != EXACT:
            granularity = PerGroup(group_size) if group_size else PerAxis(0)
            quantize_(
                model.get_submodule(task.part),
                IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), granularity),
                filter_fn=lambda module, _: isinstance(module, nn.Linear | nn.Conv2d),
            )
        with torch.no_grad():
            task.calibrate(model)
            return task.score(model, split)

    study.print_row(["Way", "Exact", "4 bits", "3 bits", "2 bits"])
    for name, own in study.test_scores(task.name, task, chosen, score).items():
        study.print_row([name, *(study.spread(own.get(bits)) for bits in _ALL)])
