"""What each method adds to a whole Trainer step on a GPU, beside torchao's QAT.

On a CPU the models shrink to toys, which show only that the benchmark runs, and Triton's
interpreter counts the launches.
"""

import copy
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.data import DataLoader

from benchmarks.harness import Row, ratio
from lightning_sdr import (
    AbsoluteNoise,
    AnalogNoise,
    DeltaRule,
    EvolutionalDropoutCallback,
    NoiseRule,
    RelativeNoise,
    Rounding,
    WeightNoise,
    WeightNoiseCallback,
)
from lightning_sdr.models import LitConvNet, LitDenseNet
from lightning_sdr.noise.rules.noise_ratio import sdr_rule
from lightning_sdr.noise.step import FIRST_STEPS

PLAIN, QAT = "plain", "torchao's QAT"


def rules(group_size: int | None) -> dict[str, NoiseRule]:
    return {
        "SDR": DeltaRule(),
        "`noise_ratio`": sdr_rule(noise_ratio=0.1),
        "`RelativeNoise`": RelativeNoise(0.1),
        "`RelativeNoise` by channel": RelativeNoise(0.1, per="channel"),
        "`AbsoluteNoise`": AbsoluteNoise(1e-3),
        "`AnalogNoise`": AnalogNoise(0.03),
        "`AnalogNoise` with `clip`": AnalogNoise(0.03, clip=2.5),
        "`Rounding`": Rounding(4, group_size=group_size, grid="signed"),
        "`Rounding` with `scale_gradient`": Rounding(
            4, group_size=group_size, grid="signed", scale_gradient=True
        ),
    }


class _Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})

    def as_one(self, work: Callable[..., Any], name_of: Callable[..., str]) -> Callable[..., Any]:
        def counted(*arguments: Any, **options: Any) -> Any:
            self.names.append(name_of(*arguments))
            with _disable_current_modes():  # The interpreter has operations of its own.
                return work(*arguments, **options)

        return counted


@contextmanager
def all_launches() -> Iterator[list[str]]:
    """Yield a list that gains each kernel, copy of a table and operation of torch's."""
    from lightning_sdr.noise.kernels import bank

    with ExitStack() as stack:
        mode = stack.enter_context(_Launches())
        launch = mode.as_one(bank.FusedBank._launch, lambda _, kernel, *__: kernel.fn.__name__)
        upload = mode.as_one(bank.upload, lambda *_: "upload")
        stack.enter_context(mock.patch.object(bank.FusedBank, "_launch", launch))
        stack.enter_context(mock.patch.object(bank, "upload", upload))
        yield mode.names


def five_shapes(layers: int, device: torch.device | str) -> nn.Module:
    shapes = [(32, 32), (64, 32), (96, 16), (128, 8), (160, 4)]
    return nn.Sequential(*(nn.Linear(*shapes[n % 5], device=device) for n in range(layers)))


def fused_launches(rule: NoiseRule, device: torch.device | str, layers: int = 5) -> list[str]:
    """Name the launches of a step that updates σ. On a CPU this needs TRITON_INTERPRET=1."""
    model = five_shapes(layers, device)
    noise = WeightNoise(model, rule=rule)
    # The first steps make the tables, and look for a draw that was written back.
    for counting in (*[nullcontext([])] * (FIRST_STEPS + 1), all_launches()):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        with counting as names:
            with noise.sampled():
                pass
            noise.update()
            noise.after_step()
    return names


def _launch_counts(device: torch.device) -> dict[str, int]:
    return {name: len(fused_launches(rule, device)) for name, rule in rules(32).items()}


def launch_rows(device: torch.device) -> Iterator[Row]:
    if device.type == "cuda":
        counts = _launch_counts(device)
    else:  # Triton chooses its interpreter when it is imported.
        command, environment = [sys.executable, "-m", __name__], {"TRITON_INTERPRET": "1"}
        counts = json.loads(subprocess.check_output(command, env=os.environ | environment))
    for name, count in counts.items():
        yield Row(f"Launches in a fused step, {name}", str(count), "≤ 8")


@dataclass
class Case:
    """A model and how it is trained.

    Attributes:
        steps: How many are timed in one fit.
        blocks: The path of a transformer's layers, which are all that is rounded.
    """

    network: nn.Module
    batch: tuple[Tensor, Tensor]
    steps: int
    precision: str = "32-true"
    blocks: str | None = None


def _images(count: int, side: int, toy: bool) -> tuple[Tensor, Tensor]:
    count, side = (2, 32) if toy else (count, side)
    return torch.randn(count, 3, side, side), torch.randint(10, (count,))


def convnet(toy: bool) -> Case:
    return Case(LitConvNet("cifar100", dropout=0.5).network, _images(128, 32, toy), 100)


def densenet(toy: bool) -> Case:
    return Case(LitDenseNet(10 if toy else 40, dropout=0.2).network, _images(100, 32, toy), 20)


def resnet(toy: bool) -> Case:
    from torchvision.models import resnet18, resnet50

    network = resnet18() if toy else resnet50()
    if toy:
        network.layer2 = network.layer3 = network.layer4 = nn.Identity()
        network.fc = nn.Linear(64, 10)
    network = network.to(memory_format=torch.channels_last)
    return Case(network, _images(128, 224, toy), 12, "bf16-mixed")


def _sizes(toy: bool, **real: int) -> dict[str, int]:
    small = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 100}
    return small | {"num_hidden_layers": 1, "num_attention_heads": 2} if toy else real


def bert(toy: bool) -> Case:
    from transformers import BertConfig, BertForSequenceClassification

    tokens = torch.randint(1, 100, (2, 8) if toy else (32, 128))
    network = BertForSequenceClassification(BertConfig(**_sizes(toy)))
    return Case(network, (tokens, tokens[:, 0] % 2), 24, "bf16-mixed", "bert.encoder")


def llama(toy: bool) -> Case:
    from transformers import LlamaConfig, LlamaForCausalLM

    widths = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    sizes = _sizes(toy, num_hidden_layers=16, num_key_value_heads=8, **widths)
    network = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False))
    tokens = torch.randint(1, 100, (2, 8) if toy else (4, 1024))
    return Case(network.bfloat16(), (tokens, tokens), 6, "bf16-true", "model.layers")


CASES = {
    "the convnet at batch 128": convnet,
    "DenseNet-40 at batch 100": densenet,
    "ResNet-50 at batch 128": resnet,
    "BERT-base at 32 × 128 tokens": bert,
    "a 1B Llama at 4 × 1,024 tokens": llama,
}


def arms(case: Case, make: Callable[[bool], Case]) -> dict[str, Callable[[], Callback] | None]:
    found: dict[str, Callable[[], Callback] | None] = {PLAIN: None}
    if make in (convnet, densenet):
        for sampler in ("multinomial", "bernoulli"):
            dropout = partial(EvolutionalDropoutCallback, sampler=sampler)
            found[f"evolutional dropout, {sampler}"] = dropout
    for name, rule in {} if make is convnet else rules(32 if case.blocks else None).items():
        include = f"network.{case.blocks}.*" if case.blocks and rule.uses("deploy") else None
        noise = partial(WeightNoiseCallback, rule, include=include, settle_batches=0)
        found[name] = partial(noise, every_n_steps=1000)
        if name == "SDR":
            found["SDR, with σ updated every step"] = partial(noise, every_n_steps=1)
    return found | ({QAT: None} if case.blocks else {})


class Timed(LightningModule):
    """Waits for the device twice in a fit: once warm, and before the last batch."""

    def __init__(self, network: nn.Module, is_transformer: bool, marks: tuple[int, int]) -> None:
        super().__init__()
        self.network, self.is_transformer, self.marks = network, is_transformer, marks
        self.times: list[float] = []

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx in self.marks:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self.times.append(time.perf_counter())

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        if self.is_transformer:
            return self.network(batch[0], labels=batch[1]).loss
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.is_transformer:
            return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)
        return torch.optim.SGD(self.parameters(), 1e-4, momentum=0.9)


class StaysOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Copying a Llama and its optimiser to the host would take longer than the fit."""


def fit(case: Case, arm: str, callback: Callback | None, device: torch.device) -> tuple[float, int]:
    """Return the seconds a step, and the GPU's peak bytes."""
    network, on_gpu = copy.deepcopy(case.network), device.type == "cuda"
    if arm == QAT:
        from torchao.quantization import quantize_
        from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

        grid = IntxFakeQuantizeConfig(torch.int4, group_size=32)
        quantize_(network.get_submodule(case.blocks), QATConfig(weight_config=grid, step="prepare"))
    warm, steps = (5, case.steps) if on_gpu else (1, 1)
    task = Timed(network, case.blocks is not None, (warm, warm + steps))
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    Trainer(
        accelerator=device.type,
        strategy=StaysOnDevice(case.batch[0].device),
        devices=1,
        precision=case.precision,
        max_epochs=1,
        callbacks=[callback] if callback else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(task, DataLoader([case.batch] * (warm + steps + 1), batch_size=None))
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else 0
    return (task.times[1] - task.times[0]) / steps, peak


def step_rows(name: str, make: Callable[[bool], Case], device: torch.device) -> Iterator[Row]:
    toy = device.type != "cuda"
    with device:
        case = make(toy)
    ways = arms(case, make)
    times: dict[str, list[float]] = {arm: [] for arm in ways}
    peaks = {}
    for index in range(1 if toy else 3):
        for arm in reversed(ways) if index % 2 else ways:
            callback = ways[arm]
            seconds, peaks[arm] = fit(case, arm, callback and callback(), device)
            times[arm].append(seconds)
    if toy:
        yield Row(f"Trainer step, {name}", f"needs a GPU; a toy trained in all {len(ways)} ways")
        return

    typical = {arm: statistics.median(seconds) for arm, seconds in times.items()}
    yield Row(f"Trainer step, {name}", f"{1e3 * typical[PLAIN]:.1f} ms")
    for arm in list(ways)[1:]:
        figure = (
            f"{ratio(times[arm], times[PLAIN], 3)}, {(peaks[arm] - peaks[PLAIN]) / 1e6:+.0f} MB"
        )
        target = "" if arm == QAT or "dropout" in arm else "≤ 1.03×"
        if QAT in ways and "Rounding" in arm:
            third = 1 + (typical[QAT] / typical[PLAIN] - 1) / 3
            target += f", and ≤ {third:.3f}× (a third of what QAT adds)"
        yield Row(f"The same with {arm}", figure, target)


def run(device: torch.device) -> Iterator[Row]:
    if find_spec("triton"):
        yield from launch_rows(device)
    for name, make in CASES.items():
        yield from step_rows(name, make, device)


if __name__ == "__main__":
    print(json.dumps(_launch_counts(torch.device("cpu"))))
