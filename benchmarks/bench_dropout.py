"""Evolutional dropout's time and memory, beside standard dropout and a textbook version."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import Row, interleave, ratio
from lightning_sdr._triton import Kernels
from lightning_sdr.dropout import DataDependentDropout, EvolutionalDropout, fused

SHAPES = [(128, 512), (100, 4096), (100, 12288), (128, 65536)]
SAMPLERS = ["multinomial", "bernoulli"]
# What leaves each of DenseNet-40's three blocks, at batch 100.
BLOCK_OUTPUTS = [(100, 168, 32, 32), (100, 312, 16, 16), (100, 456, 8, 8)]

Layer = Callable[[Tensor], Tensor]


def textbook(x: Tensor) -> Tensor:
    k = x.shape[1] // 2
    roots = x.detach().square().mean(0).sqrt()
    probabilities = roots / roots.sum()
    law = torch.distributions.Multinomial(k, probabilities, validate_args=False)
    return x * (law.sample((len(x),)) / (k * probabilities))


def activations(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Rectified values, from units of very different sizes."""
    sizes = torch.randn(shape[1:], device=device).exp()
    return (torch.randn(shape, device=device).relu() * sizes).requires_grad_()


def forward_and_backward(layer: Layer, x: Tensor) -> Callable[[], object]:
    gradient = torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x), x, gradient)


def speed(device: torch.device) -> Iterator[Row]:
    layers: dict[str, Layer] = {name: EvolutionalDropout(sampler=name) for name in SAMPLERS}
    layers |= {"standard": functional.dropout, "textbook": textbook}
    for shape in SHAPES:
        x = activations(shape, device)
        times = interleave({n: forward_and_backward(f, x) for n, f in layers.items()}, device)
        for sampler in SAMPLERS:
            what = f"`EvolutionalDropout`, {sampler}, {shape[0]}×{shape[1]}"
            figure = ratio(times[sampler], times["standard"])
            yield Row(f"{what}: time over `F.dropout`", figure, "at most 1.0× on CPU")
            figure = ratio(times["textbook"], times[sampler])
            yield Row(f"{what}: speed-up over `distributions.Multinomial`", figure, "at least 3×")


def share_of_densenet_step(device: torch.device) -> Iterator[Row]:
    what = "One `EvolutionalDropout` a block, {}: time over a DenseNet-40 step"
    target = "at most 0.05× on a GPU"
    if device.type == "cpu":
        yield from (Row(what.format(sampler), "not measured", target) for sampler in SAMPLERS)
        return
    yield from (
        Row(what.format(sampler), figure, target)
        for sampler, figure in densenet_ratios(device, batch=100).items()
    )


def densenet_ratios(device: torch.device, batch: int, rounds: int = 15) -> dict[str, str]:
    from lightning_sdr.models import LitDenseNet

    model = LitDenseNet(40).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, nesterov=True)
    images = torch.randn(batch, 3, 32, 32, device=device)
    labels = torch.randint(10, (batch,), device=device)
    outputs = [activations((batch, *shape[1:]), device) for shape in BLOCK_OUTPUTS]

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def three_layers(sampler: str) -> Callable[[], object]:
        works = [forward_and_backward(EvolutionalDropout(sampler=sampler), x) for x in outputs]
        return lambda: [work() for work in works]

    works = {sampler: three_layers(sampler) for sampler in SAMPLERS}
    times = interleave(works | {"step": step}, device, rounds)
    return {sampler: ratio(times[sampler], times["step"], digits=3) for sampler in SAMPLERS}


class _Launches(TorchDispatchMode):
    """Counts torch's operations, other than views and allocations."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "empty" not in function.__name__
        return function(*args, **kwargs or {})


def count_launches(layer: Layer, x: Tensor) -> int:
    """Count torch's operations and Triton's kernels in one forward and backward pass."""
    work, launches = forward_and_backward(layer, x), _Launches()
    work()  # The first call checks the kernels.
    with ExitStack() as stack:
        if jit := sys.modules.get("triton.runtime.jit"):
            bind = jit.KernelInterface.__getitem__

            def counted(kernel: object, grid: object) -> Callable[..., None]:
                def launch(*arguments: object, **options: object) -> None:
                    before = launches.count  # The interpreter uses torch to copy its arguments.
                    bind(kernel, grid)(*arguments, **options)
                    launches.count = before + 1

                return launch

            stack.enter_context(mock.patch.object(jit.KernelInterface, "__getitem__", counted))
        with launches:
            work()
    return launches.count


def launches(device: torch.device) -> Iterator[Row]:
    """On a CPU, TRITON_INTERPRET=1 gives the count of CUDA's kernels."""
    x = activations((32, 512), device)
    for sampler in SAMPLERS:
        what = f"`EvolutionalDropout`, {sampler}: launches, forward and backward"
        count = count_launches(EvolutionalDropout(sampler=sampler), x)
        yield Row(what, str(count), "at most 6 on CUDA")


def idle_launcher(kernel: object, grid: object) -> Callable[..., None]:
    return lambda *_, **__: None


def host_time(device: torch.device) -> Iterator[Row]:
    """What the fused form costs the host, which is all that it costs on a fast enough GPU.

    The launches do nothing, and the input is so small that `nn.Dropout` has next to no arithmetic.
    """
    if device.type != "cpu" or not find_spec("triton"):
        return
    from triton.runtime.jit import KernelInterface

    from lightning_sdr.dropout import kernels  # noqa: F401 (Imported before the variable is set.)

    x = activations((8, 32), device)
    layers = {name: EvolutionalDropout(sampler=name) for name in SAMPLERS}
    works = {
        n: forward_and_backward(f, x) for n, f in (layers | {"standard": nn.Dropout()}).items()
    }
    unchecked = {key: Kernels("a benchmark", lambda _: None) for key in fused._KERNELS}
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),  # Sends CPU tensors to the kernels.
        mock.patch.dict(fused._KERNELS, unchecked),
        mock.patch.object(KernelInterface, "__getitem__", idle_launcher),
    ):
        times = interleave(works, device, rounds=31)
    for sampler in SAMPLERS:
        what = f"Fused `EvolutionalDropout`, {sampler}, launches stubbed out: over `nn.Dropout`"
        yield Row(what, ratio(times[sampler], times["standard"]), "at most 1.4×")


def bytes_kept(layer: nn.Module, x: Tensor) -> int:
    sizes = []

    def measure(saved: Tensor) -> Tensor:
        sizes.append(saved.untyped_storage().nbytes())
        return saved

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda saved: saved):
        layer(x)
    return sum(sizes)


def memory(device: torch.device) -> Iterator[Row]:
    for rows, units in [SHAPES[-1], (8, 2**20)]:
        x = activations((rows, units), device)
        for sampler in SAMPLERS:
            each = (bytes_kept(EvolutionalDropout(sampler=sampler), x) - 4 * units) / x.numel()
            yield Row(
                f"`EvolutionalDropout`, {sampler}, {rows}×{units}: kept for backward",
                f"{each:.2f} bytes an element, plus 4 a unit",
                "at most 2, plus 4 a unit",
            )


def noise(device: torch.device) -> Iterator[Row]:
    """The squared change to Gaussian values, over the p/(1 − p) of standard dropout."""
    x = torch.randn(256, 1000, generator=torch.Generator().manual_seed(0)).to(device)
    for p in [0.05, 0.1, 0.2, 0.3, 0.5]:
        for sampler in SAMPLERS:
            added = (
                EvolutionalDropout(p, sampler=sampler)(x) - x
            ).square().sum() / x.square().sum()
            what = f"`sampler={sampler!r}` at p = {p}: noise over `nn.Dropout`'s"
            yield Row(what, f"{added * (1 - p) / p:.1f}×")


def scaling(device: torch.device) -> Iterator[Row]:
    shapes = {"base": (100, 4096), "units": (100, 40960), "batch": (1000, 4096)}
    for sampler in SAMPLERS:
        layer = EvolutionalDropout(sampler=sampler)
        works = {n: forward_and_backward(layer, activations(s, device)) for n, s in shapes.items()}
        times = interleave(works, device)
        for grown in ["units", "batch"]:
            what = f"`EvolutionalDropout`, {sampler}: time with ten times the {grown} of 100×4096"
            yield Row(what, ratio(times[grown], times["base"], digits=1), "about 10×")


def sparse_scaling(device: torch.device) -> Iterator[Row]:
    narrow, wide, n_rows, per_row = 20_000, 1_355_191, 100, 200
    rows = torch.arange(n_rows, device=device).repeat_interleave(per_row)
    works = {}
    for width in [narrow, wide]:
        columns = torch.randint(width, rows.shape, device=device)
        values = torch.rand(rows.shape, device=device)
        indices = torch.stack([rows, columns])
        x = torch.sparse_coo_tensor(indices, values, (n_rows, width), check_invariants=True)
        layer = DataDependentDropout(probabilities=torch.rand(width) + 0.1).to(device)
        works[str(width)] = partial(layer, x.coalesce())
    times = interleave(works, device)
    what = f"Sparse `DataDependentDropout`, same non-zeros: time at d = {wide:,} over {narrow:,}"
    yield Row(what, ratio(times[str(wide)], times[str(narrow)]), "at most 2×")


def run(device: torch.device) -> Iterator[Row]:
    yield from launches(device)
    if os.getenv("TRITON_INTERPRET") == "1":  # The interpreter's times say nothing.
        return
    for benchmark in [speed, host_time, share_of_densenet_step, memory, noise, scaling]:
        yield from benchmark(device)
    if device.type != "mps":  # There, sparse masks are drawn on the CPU.
        yield from sparse_scaling(device)
