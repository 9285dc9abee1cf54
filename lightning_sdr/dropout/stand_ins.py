"""What surgery leaves in a model. All of it pickles, and none of it has state to save."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.dropout.layers import EvolutionalDropout


class UnbatchedAwareDropout(EvolutionalDropout):
    """Stands in for `Dropout1d` or `Dropout3d`, which also take an input with no batch axis."""

    unbatched_dims: int

    @override
    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == self.unbatched_dims:
            return super().forward(input.unsqueeze(0)).squeeze(0)
        return super().forward(input)


# A schedule that looks for its layers with `isinstance` still finds these.
class EvolutionalDropout1d(UnbatchedAwareDropout, nn.Dropout1d):
    unbatched_dims = 2


class EvolutionalDropout2d(EvolutionalDropout, nn.Dropout2d):
    pass


class EvolutionalDropout3d(UnbatchedAwareDropout, nn.Dropout3d):
    unbatched_dims = 4


# Exact types only: a subclass may do anything in its forward.
STAND_INS: dict[type[nn.Module], type[EvolutionalDropout]] = {
    nn.Dropout: EvolutionalDropout,
    nn.Dropout1d: EvolutionalDropout1d,
    nn.Dropout2d: EvolutionalDropout2d,
    nn.Dropout3d: EvolutionalDropout3d,
}


def share_attributes(stand_in: EvolutionalDropout, old: _DropoutNd) -> Callable[[], None]:
    """Give both layers one rate, mode and set of hooks, so that either can be scheduled.

    The result parts them again. The old layer keeps any rate that was set in between.
    """
    shared, own_rate, given_rate = vars(old), old.p, stand_in.p
    added = vars(stand_in).keys() - shared.keys()
    shared.update({key: vars(stand_in)[key] for key in added}, p=given_rate)
    stand_in.__dict__ = shared

    def part() -> None:
        stand_in.__dict__ = dict(shared)
        for key in added:
            del shared[key]
        if old.p == given_rate:
            old.p = own_rate

    return part


class DropoutHook:
    """A forward hook that applies `layer` to a module's output, or to the first of several."""

    def __init__(self, name: str, layer: EvolutionalDropout) -> None:
        self.name = name
        self.layer = layer

    def __call__(self, module: nn.Module, inputs: object, output: Any) -> Any:
        # The layer is no child of the model, so it stays in training mode and is skipped here.
        return self._drop(output) if module.training else output

    def _drop(self, output: Any) -> Any:
        if isinstance(output, Tensor):
            return self.layer(output)
        if isinstance(output, tuple | list) and output:
            items = [self._drop(output[0]), *output[1:]]
            return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
        raise RefusalError(
            f"after names {self.name!r}, which must return a tensor or a tuple that begins with "
            f"one, got {type(output).__name__}."
        )
