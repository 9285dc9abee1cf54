"""What an arm needs to know of a user's model, found by building it."""

import zlib
from dataclasses import dataclass

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy

from lightning_sdr.experiments.building import build_run
from lightning_sdr.experiments.dropout_switch import dropout_rates
from lightning_sdr.experiments.groups import uneven_weights
from lightning_sdr.experiments.run_spec import RunSpec

_SAMPLE = 1024


@dataclass(frozen=True)
class Inspection:
    """`dropout` is None for a model that makes its layers only when training starts."""

    dropout: dict[str, float] | None
    # The size and a checksum of each matrix that is not one constant.
    matrices: dict[str, tuple[int, int]]
    uneven: list[str]


def inspect_model(run: RunSpec, group_size: int | None) -> Inspection:
    model, matrices = build_run(run).model, {}
    for name, weight in model.named_parameters():
        if not is_lazy(weight) and not weight.is_meta and weight.ndim > 1 and weight.numel():
            flat = weight.detach().flatten()
            sample = flat[:: len(flat) // _SAMPLE + 1].to("cpu", torch.float32)
            if sample.min() < sample.max():
                matrices[name] = len(flat), zlib.crc32(sample.numpy().tobytes())
    late = is_overridden("configure_model", model)
    uneven = uneven_weights(model, group_size) if matrices else []
    return Inspection(None if late else dropout_rates(model), matrices, uneven)


def is_pretrained(first: Inspection, second: Inspection) -> bool:
    """Say whether most weights were the same under two seeds, and so were loaded."""
    same = [one[0] for name, one in first.matrices.items() if second.matrices.get(name) == one]
    return 2 * sum(same) > sum(size for size, _ in first.matrices.values())
