"""What we ask of any optimiser, wrappers included."""

from torch.optim import Optimizer


def parameter_ids(optimizer: Optimizer) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}
