"""What surgery leaves in a model. All of it pickles, and none of it has state to save.

No module is exchanged. A dropout module gets another `forward`, as an attribute of the instance, so
it keeps its class, hooks and settings for all code that looks for it or holds it.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn import functional as F  # noqa: F401 (TorchScript looks for it here.)
from torch.nn.modules.dropout import _DropoutNd
from typing_extensions import override

from lightning_sdr._errors import RefusalError
from lightning_sdr.dropout.inputs import is_whole_batch
from lightning_sdr.dropout.layers import EvolutionalDropout

# Models that earlier releases pickled with their dropout replaced refer to these names.
EvolutionalDropout1d = EvolutionalDropout2d = EvolutionalDropout3d = EvolutionalDropout

_DIMS_WITHOUT_BATCH = {nn.Dropout1d: 2, nn.Dropout3d: 4}
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _scripted_as(source: Callable[..., Any]) -> Callable[[_Method], _Method]:
    """Make TorchScript compile `source` in a method's place, with the names of this file."""

    def decorate(method: _Method) -> _Method:
        vars(method)["__wrapped__"] = source
        return method

    return decorate


class StandIn(EvolutionalDropout):
    """The layer that does a dropout module's work. A rate that is set on either holds for both."""

    _replaced: _DropoutNd

    def __init__(self, replaced: _DropoutNd, p: float, units: str | None, sampler: str | None):
        vars(self)["_replaced"] = replaced
        super().__init__(p, units=units, sampler=sampler)

    @property
    @override
    def p(self) -> float:
        return self._replaced.p

    @p.setter
    def p(self, p: float) -> None:
        self._replaced.p = p


def _forward_for(kind: type[nn.Module]) -> Callable[..., Any]:
    @_scripted_as(kind.forward)
    def forward(self: Any, input: Tensor) -> Any:
        return self._replacement.run(input)

    return forward


# Exact types only, because a subclass may do anything in its forward.
FORWARDS: dict[type[nn.Module], Callable[..., Any]] = {
    kind: _forward_for(kind) for kind in (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
}


class Replacement:
    """Sends a dropout module's training batches to the newest of `layers`.

    All other input goes to the `forward` that the module had before.
    """

    def __init__(self, module: _DropoutNd) -> None:
        self.module = module
        self.layers: list[StandIn] = []
        self.earlier = vars(module).pop("forward", None)
        vars(module)["_replacement"] = self
        self._bind()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle stores a method as its name. This object precedes `forward` among the module's
        # attributes, so it can bind the method before pickle looks that name up.
        vars(self).update(state)
        self._bind()

    def _bind(self) -> None:
        # Older releases of torch.compile break the graph at a method of any other object.
        vars(self.module)["forward"] = MethodType(FORWARDS[type(self.module)], self.module)

    def remove(self, layer: StandIn) -> None:
        self.layers.remove(layer)
        # Another library may have wrapped our `forward` since, and will go on calling it.
        is_outermost = getattr(self.module.forward, "__func__", None) in FORWARDS.values()
        if is_outermost and not self.layers:
            del vars(self.module)["forward"], vars(self.module)["_replacement"]
            if self.earlier is not None:
                vars(self.module)["forward"] = self.earlier

    def run(self, x: Tensor) -> Any:
        kind = type(self.module)
        if not (self.layers and self.module.training and is_whole_batch(x)):
            return self.earlier(x) if self.earlier else kind.forward(self.module, x)
        if x.dim() == _DIMS_WITHOUT_BATCH.get(kind):
            return self.layers[-1].forward(x.unsqueeze(0)).squeeze(0)
        return self.layers[-1].forward(x)


def replace_forward(module: _DropoutNd, layer: StandIn) -> Callable[[], None]:
    """Make `layer` do the module's work, and return the function that undoes this."""
    replacement = vars(module).get("_replacement") or Replacement(module)
    replacement.layers.append(layer)
    return partial(replacement.remove, layer)


def _no_hook(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
    return output


class DropoutHook:
    """A forward hook that applies `layer` to a module's output, or to the first of several."""

    def __init__(self, name: str, layer: EvolutionalDropout) -> None:
        self.name = name
        self.layer = layer

    def __call__(self, module: nn.Module, inputs: object, output: Any) -> Any:
        # The layer is no child of the model, so it stays in training mode and is skipped here.
        return self._drop(output) if module.training else output

    @_scripted_as(_no_hook)
    def evolutional_dropout(self, module: nn.Module, inputs: object, output: Any) -> Any:
        """The hook as a method, since TorchScript refuses a hook that is not a function."""
        return self(module, inputs, output)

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
