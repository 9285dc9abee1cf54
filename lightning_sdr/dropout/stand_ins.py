"""What surgery leaves in a model. All of it pickles, and none of it has state to save."""

from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lightning_sdr.dropout.layers import EvolutionalDropout


class UnbatchedAwareDropout(EvolutionalDropout):
    """Stands in for `Dropout1d` or `Dropout3d`, which also take an input with no batch axis."""

    def __init__(self, p: float, unbatched_dims: int, *, units: str, sampler: str) -> None:
        super().__init__(p, units=units, sampler=sampler)
        self.unbatched_dims = unbatched_dims

    @override
    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == self.unbatched_dims:
            return super().forward(input.unsqueeze(0)).squeeze(0)
        return super().forward(input)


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
        raise ValueError(
            f"after names {self.name!r}, which must return a tensor or a tuple that begins with "
            f"one, got {type(output).__name__}."
        )
