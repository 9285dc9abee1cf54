"""Keeps the inputs of a model's last forward calls, and repeats those to measure statistics."""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from lightning_sdr._seeding import seeded_global_generator
from lightning_sdr.noise.batch_norm.refresh import remeasuring, running_norms
from lightning_sdr.noise.batch_norm.sampling import row_moments
from lightning_sdr.noise.batch_norm.traces import map_tensors, without_trace
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.changes import sharded_modules

MOST_BATCHES = 16
MOST_BYTES = 2**28
BATCHES_FOR_ONE_REPEAT = 10

# Some layers' running mean and variance.
Measured = dict[_NormBase, list[Tensor]]


def buffers_of(layer: _NormBase) -> list[Tensor]:
    return [buffer for buffer in (layer.running_mean, layer.running_var) if buffer is not None]


def copies_of(layers: Iterable[_NormBase]) -> Measured:
    ready = (layer for layer in layers if not any(map(is_lazy, buffers_of(layer))))
    return {layer: [buffer.clone() for buffer in buffers_of(layer)] for layer in ready}


class _Call(NamedTuple):
    """`learning` says for each of the module's norm layers whether it took in this call."""

    recorder: "_Recorder"
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    learning: list[bool]
    autocast: torch.dtype | None


def _copied(inputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), inputs)


def _tensors(batch: list[_Call]) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, [call.inputs for call in batch])
    return found


class _Recorder:
    """Stands in for one module's `forward`, as a hook would miss a call of that method by name."""

    def __init__(self, module: nn.Module, calls: "ForwardCalls") -> None:
        self.module, self.layers, self._calls = module, running_norms(module), calls
        self._forward: Callable[..., Any] = module.forward
        self._shadowed: dict[str, object] = {}

        def forward(receiver: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if receiver is not module:  # A deep copy of the model has taken this along.
                return type(receiver).forward(receiver, *args, **kwargs)
            return self._record(args, kwargs)

        def _replicate_for_data_parallel(receiver: nn.Module) -> nn.Module:
            replica: nn.Module = type(receiver)._replicate_for_data_parallel(receiver)
            self._take_off(replica)
            return replica

        # Some code chooses what to pass by the arguments that `forward` names.
        vars(forward)["__signature__"] = inspect.signature(type(module).forward)
        # The same objects in every batch, or a compiled model would be compiled again.
        methods = (forward, _replicate_for_data_parallel)
        self._methods = {method.__name__: MethodType(method, module) for method in methods}

    def install(self) -> None:
        own = vars(self.module)
        self._forward = self.module.forward
        self._shadowed = {name: own[name] for name in self._methods if name in own}
        own.update(self._methods)

    def remove(self) -> None:
        self._take_off(self.module)

    def _take_off(self, module: nn.Module) -> None:
        for name, method in self._methods.items():
            if vars(module).get(name) is method:
                del vars(module)[name]
        vars(module).update(self._shadowed)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls = self._calls
        # Activation checkpointing makes its calls again during backward.
        if calls.is_inside or not (torch.compiler.is_compiling() or _is_outside_backward()):
            return self._forward(*args, **kwargs)
        learning = [layer.training and layer.momentum != 0 for layer in self.layers]
        if any(learning):
            kind = buffers_of(self.layers[0])[0].device.type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            calls.of_this_batch.append(_Call(self, _copied((args, kwargs)), learning, autocast))
        calls.is_inside = True
        try:
            return self._forward(*args, **kwargs)
        finally:
            calls.is_inside = False


def _is_outside_backward() -> bool:
    return torch._C._current_graph_task_id() == -1


class ForwardCalls:
    """Records each outermost call of a module that has norm layers inside it.

    Attributes:
        needs_all_processes: A repeat communicates, under SyncBatchNorm or FSDP2.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._layers = model, running_norms(model)
        self._sharded: list[object] = [*sharded_modules(model)]
        holders = (m for m in model.modules() if not isinstance(m, _NormBase) and running_norms(m))
        self._recorders = [_Recorder(module, self) for module in holders]
        synced = any(isinstance(layer, nn.SyncBatchNorm) for layer in self._layers)
        self.needs_all_processes = torch.distributed.is_initialized() and (
            synced or bool(self._sharded)
        )
        self.of_this_batch: list[_Call] = []
        self.is_inside = self._is_recording = False
        self._batches: deque[tuple[list[_Call], int]] = deque(maxlen=MOST_BATCHES)
        self._count, self._was_repeated = 0, False

    def start(self) -> None:
        self.stop()
        self._is_recording = True
        for recorder in self._recorders:
            recorder.install()

    def stop(self) -> bool:
        """End a batch, and say whether it trained any norm layer."""
        for recorder in self._recorders if self._is_recording else ():
            recorder.remove()
        batch, self.of_this_batch = self.of_this_batch, []
        self.is_inside = self._is_recording = False
        if not batch:
            return False
        # A checkpoint holds no inputs, so no measurement may use those from before a save.
        if self._was_repeated:
            self._batches.clear()
            self._count, self._was_repeated = 0, False
        tensors = _tensors(batch)
        if any(tensor.is_cuda for tensor in tensors):
            # A CUDA graph may have made the copies, and would overwrite them at its next replay.
            batch = [call._replace(inputs=_copied(call.inputs)) for call in batch]
        self._batches.append((batch, sum(t.numel() * t.itemsize for t in tensors)))
        self._count += 1
        while len(self._batches) > 1 and sum(size for _, size in self._batches) > MOST_BYTES:
            self._batches.popleft()
        return True

    def _chosen(self) -> list[list[_Call]]:
        """Return the latest batches that are due, but pass over an epoch's short last one."""
        latest = [batch for batch, _ in reversed(self._batches)]
        table = torch.zeros(MOST_BATCHES, 2, dtype=torch.int64, device="cpu")
        for age, batch in enumerate(latest):
            table[age, 0] = 1
            table[age, 1] = next((len(t) for t in _tensors(batch) if t.dim()), 0)
        if self.needs_all_processes and (everyone := torch.distributed.group.WORLD):
            table = shards.sum_over((everyone,), table)
            latest = latest[: int((table[:, 0] == everyone.size()).sum())]
        ages = sorted(range(len(latest)), key=lambda age: -int(table[age, 1]))
        return [latest[age] for age in ages[: max(1, self._count // BATCHES_FOR_ONE_REPEAT)]]

    def repeat(self) -> tuple[Measured, dict[_NormBase, list[Tensor]]]:
        """Return the statistics at the present weights, and each layer's `row_moments`.

        The model is left as it was.
        """
        self._was_repeated = True
        device = buffers_of(self._layers[0])[0].device
        rows: dict[_NormBase, list[Tensor]] = defaultdict(list)

        def note_rows(layer: _NormBase, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
            if layer.training:
                inputs = [*args, *kwargs.values()][0]
                has_rows = inputs.shape[1] == layer.num_features  # InstanceNorm takes one alone.
                rows[layer].append(row_moments(inputs if has_rows else inputs[None]))

        def moved(tensor: Tensor) -> Tensor:
            """Return a copy for `forward` to write to. After a fit the model is on the CPU."""
            return tensor.to(device if device.type == "cpu" else tensor.device, copy=True)

        with (
            torch.inference_mode(False),
            torch.no_grad(),
            seeded_global_generator(0, device),
            without_trace(self._model),
            remeasuring(self._layers),
            ExitStack() as stack,
        ):
            stack.callback(setattr, self, "is_inside", self.is_inside)
            self.is_inside = True
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(note_rows, with_kwargs=True))
            for call in (call for batch in self._chosen() for call in batch):
                module = call.recorder.module
                for layer, learning in zip(call.recorder.layers, call.learning, strict=True):
                    layer.training = learning
                # Its own hooks have made the inputs already, but FSDP2's must gather the weights.
                forward = module if module in self._sharded else module.forward
                args, kwargs = map_tensors(moved, call.inputs)
                with torch.autocast(device.type, call.autocast, enabled=call.autocast is not None):
                    forward(*args, **kwargs)
            return copies_of(rows), rows
