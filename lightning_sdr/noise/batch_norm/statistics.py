"""Puts statistics that were measured in place of those that training at a draw has left."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from lightning_sdr.noise.batch_norm.calls import ForwardCalls, Measured, buffers_of, copies_of
from lightning_sdr.noise.batch_norm.refresh import running_norms
from lightning_sdr.noise.batch_norm.sampling import best_guess
from lightning_sdr.noise.batch_norm.settling import Settling
from lightning_sdr.noise.context import Position
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import norm

_REMEDY = "call lightning_sdr.refresh_batch_norm(model, train_loader)"


def write(statistics: Measured) -> None:
    for layer, values in statistics.items():
        for buffer, value in zip(buffers_of(layer), values, strict=True):
            buffer.data.copy_(value)  # Through `data`, as a graph may have saved the buffer.


@contextmanager
def swapped_in(statistics: Measured) -> Iterator[None]:
    before = copies_of(statistics)
    try:
        write(statistics)
        yield
    finally:
        write(before)


class RunningStatistics:
    """A model's norm layers during a run. Training goes on from its own running averages.

    Attributes:
        layers: Those that are followed; none outside a run.
        calls: Their model's last forward calls, unless another callback records those.
    """

    def __init__(self, settle_batches: int) -> None:
        self.settling = Settling(settle_batches)
        self.layers: list[_NormBase] = []
        self.calls: ForwardCalls | None = None
        self._model = nn.Module()
        self._momenta: dict[_NormBase, float | None] = {}
        self._by_weights: dict[tuple[float, ...], Measured] = {}
        self._reached: set[_NormBase] = set()
        # What training left, while measured statistics lie in the layers or in a checkpoint.
        self._left: list[list[Tensor]] = []
        self._to_put_back: Measured = {}
        self._versions: list[int] = []
        self._has_trained = self._is_distorted = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"calls": None}  # They are the user's data.

    def begin_run(self, model: nn.Module, *, records: bool) -> None:
        self._model, self.layers, self._by_weights = model, running_norms(model), {}
        # SAM sets the momentum to 0 for its second pass, and may leave it so.
        self._momenta = {layer: layer.momentum for layer in self.layers}
        self.calls = ForwardCalls(model) if records and self.layers else None
        self._versions, self._reached = self._counter_versions(), set()
        self._has_trained = self._is_distorted = False

    def _counter_versions(self) -> list[int]:
        counters = (layer.num_batches_tracked for layer in self.layers)
        return [counter._version for counter in counters if counter is not None]

    def _is_training(self) -> bool:
        # A step may leave the model in evaluation mode, and switch back when it next begins.
        return self._has_trained or any(layer.training for layer in self.layers)

    def is_noise_free(self, position: Position) -> bool:
        """Decide whether a batch that would get lasting noise is among the last."""
        self._is_distorted = not (self.settling.is_due(position) and self._is_training())
        if self._is_distorted:
            self.settling.interrupt()
        else:
            self.settling.count(position, self.layers)
        return not self._is_distorted

    def put_back(self) -> None:
        """Go on from training's own statistics, so that measuring does not change the run."""
        left, self._left = self._left, []
        for layer, values in zip(self.layers, left, strict=False):
            if layer.training and values[0].shape == buffers_of(layer)[0].shape:
                write({layer: values})

    def begin_batch(self, *, counts: bool) -> None:
        """Unless it `counts`, the batch is kept out of the running averages."""
        self._to_put_back = {} if counts else copies_of(self.layers)
        self._versions = self._counter_versions()
        if self.calls:
            self.calls.start()

    def end_batch(self) -> None:
        if self.calls and self.calls.stop():
            self._by_weights = {}
        self._has_trained = self._versions != self._counter_versions()
        write(self._to_put_back)
        self._to_put_back = {}

    def measure(self) -> Measured:
        """Return the statistics at the weights that the model holds, where they can be known."""
        if not self.calls:
            return {}
        settled = {} if self._left else self.settling.statistics(self._momenta)
        # A validation, a save and the run's end often follow each other at the same weights.
        if (key := self._weights_key()) not in self._by_weights:
            self._by_weights[key] = self._repeated(self.calls, settled)
        return settled | self._by_weights[key]

    def _weights_key(self) -> tuple[float, ...]:
        weights = (shards.local(p.detach()) for p in self._model.parameters() if not is_lazy(p))
        sizes = [norm(w).float().nan_to_num() for w in weights if w.layout == torch.strided]
        return tuple(torch.stack([size.to(sizes[0].device) for size in sizes]).tolist())

    def _repeated(self, calls: ForwardCalls, settled: Measured) -> Measured:
        try:
            found, rows = calls.repeat()
        except Exception as error:
            shards.warn_once(
                "BatchNorm's statistics still include the weight noise, as the model's forward "
                f"failed when it was repeated without gradients ({error!r:.200}); {_REMEDY}."
            )
            self._reached.update(self.layers)  # One warning is enough.
            return {}
        self._reached.update(found)
        return {
            layer: best_guess(measured, rows[layer], settled.get(layer) or buffers_of(layer))
            for layer, measured in found.items()
        }

    @contextmanager
    def noting_what_training_left(self) -> Iterator[None]:
        """Inside, other statistics may lie in the layers without reaching `state_dict`."""
        left = self._left
        self.note_what_training_left()
        try:
            yield
        finally:
            self._left = left

    def note_what_training_left(self) -> None:
        self._left = self._left or list(copies_of(self.layers).values())

    def keep_measured(self) -> None:
        """Leave measured statistics in the layers until the next batch, or the user's refresh."""
        if self.calls and self._weights_key() not in self._by_weights:
            measured = self.measure()
            self.note_what_training_left()
            write(measured)

    def end_run(self) -> None:
        missed = [m for m in self.layers if m not in self._reached and m.training]
        if self.calls and self._is_distorted and missed:
            shards.warn_once(
                "BatchNorm's statistics still include the weight noise, as the step calls those "
                "layers one by one, and the run ended before its noise-free last batches; "
                f"call them through a module's forward, or {_REMEDY}."
            )
        self.settling.interrupt()
        self._left = []

    def state_dict(self) -> dict[str, Any]:
        left = self._left or copies_of(self.layers).values()
        return self.settling.state_dict() | {"running": [[t.cpu() for t in own] for own in left]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.settling.load_state_dict(state)
        self._left = state.get("running", [])
