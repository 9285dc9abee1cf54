"""Under DDP, each process absorbs a write to its own draw, and so the replicas part for good."""

from itertools import compress

import torch
from torch import nn
from torch.distributed import ProcessGroup, broadcast, get_global_rank

from lightning_sdr.noise.engine import Engine
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import untracked


def replicas_of(wrapped: object) -> ProcessGroup | None:
    """Return DDP's processes, unless `Join` lets them take unequal numbers of steps."""
    inner = getattr(wrapped, "_forward_module", wrapped)  # Fabric's.
    in_step = (
        isinstance(inner, nn.parallel.DistributedDataParallel) and not inner._join_config.enable
    )
    return getattr(inner, "process_group", None) if in_step else None


def copy_from_first(tensor: torch.Tensor, replicas: ProcessGroup) -> None:
    first = tensor.clone(memory_format=torch.contiguous_format)
    broadcast(first, get_global_rank(replicas, 0), replicas)
    tensor.copy_(first)


@untracked()
def reconcile(engine: Engine, replicas: ProcessGroup) -> bool:
    """Give all replicas the first one's μ where a draw was changed, and say whether any was."""
    for bank in engine.banks:
        bank.report_absorbed()
    weights = engine.weights
    flags = torch.tensor([weight.absorbed for weight in weights], dtype=torch.int32, device="cpu")
    changed = list(compress(weights, shards.sum_over((replicas,), flags).tolist()))
    for weight in changed:
        copy_from_first(weight.live(), replicas)
        weight.absorbed = False
    return bool(changed)
