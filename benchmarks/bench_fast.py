"""What the `fast` overlay buys, and each of its parts: channels-last, bf16 and compilation."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Row, interleave, ratio
from lightning_sdr.models import LitDenseNet

# name: (channels_last, bf16, compile_network)
SETTINGS = {
    "plain": (False, False, False),
    "channels-last": (True, False, False),
    "channels-last and compiled": (True, False, True),
    "channels-last and bf16-mixed": (True, True, False),
    "`fast` (all three)": (True, True, True),
}


def _training_step(
    depth: int, images: Tensor, channels_last: bool, bf16: bool, compile_network: bool
) -> Callable[[], None]:
    model = LitDenseNet(depth, channels_last=channels_last, compile_network=compile_network)
    model.to(images.device).setup("test")  # Any stage compiles; this one needs no Trainer.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True)
    labels = torch.randint(10, (len(images),), device=images.device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
            loss = functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def run(device: torch.device, depth: int = 40, batch_size: int | None = None) -> Iterator[Row]:
    # A CPU without bf16 instructions emulates them, many times slower.
    batch_size = batch_size or (100 if device.type == "cuda" else 8)
    images = torch.randn(batch_size, 3, 32, 32, device=device)
    works = {name: _training_step(depth, images, *flags) for name, flags in SETTINGS.items()}
    times = interleave(works, device, rounds=5)
    for name in list(SETTINGS)[1:]:
        yield Row(
            f"A DenseNet-{depth} step, batch {batch_size}, {name}: time against plain float32",
            ratio(times[name], times["plain"]),
        )
