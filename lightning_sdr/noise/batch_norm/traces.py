"""Copies of a call's inputs, and undoing whatever a repeated call does to the model."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map

from lightning_sdr._names import is_a
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.changes import sharded_modules
from lightning_sdr.noise.model.memory import is_plain
from lightning_sdr.noise.weight import same

_DEEPEST_OBJECT = 3


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Any, depth: int = 0) -> Any:
    """Map the tensors in containers, and in objects such as a dataclass or a batch of graphs."""

    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if torch.compiler.is_compiling() or depth == _DEEPEST_OBJECT:
            return leaf
        if callable(leaf) and not hasattr(leaf, "keys"):  # A module or function is no data.
            return leaf
        own = dict(getattr(leaf, "__dict__", {}))
        new = map_tensors(function, own, depth + 1)
        if all(a is b for a, b in zip(tree_leaves(own), tree_leaves(new), strict=True)):
            return leaf
        vars(twin := copy.copy(leaf)).update(new)
        return twin

    return tree_map(mapped, inputs)


def _contents(container: Any) -> list[object]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]


@contextmanager
def without_trace(model: nn.Module) -> Iterator[None]:
    """Run the model in evaluation mode, and then take back what its forward has changed.

    That covers each module's attributes, the lists and dictionaries among them, and its tensors.
    """
    modules = [module for module in model.modules() if hasattr(module, "training")]
    with ExitStack() as undo:
        for sharded in sharded_modules(model):
            sharded.reshard()
        attributes = [value for module in modules for value in vars(module).values()]
        for container in (*map(vars, modules), *attributes):
            if isinstance(container, dict | list):
                undo.callback(_refill, container, copy.copy(container))
        for tensor in (*model.parameters(), *model.buffers(), *attributes):
            has_values = isinstance(tensor, Tensor) and not is_lazy(tensor)
            if has_values and is_plain(part := shards.local(tensor)):
                undo.callback(_rewrite, part, part.data, part.data.clone())
        for sharded in sharded_modules(model):
            undo.callback(sharded.reshard)
        for module in modules:
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if hasattr(module, "log_dict"):  # A LightningModule may log in its `forward`.
                vars(module)["log"] = lambda *_, **__: None
        # Compiling for these few calls would take longer than they do.
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        else:  # For torch 2.5. The attribute is put back with all the others.
            for wrapper in (module for module in modules if is_a(module, "OptimizedModule")):
                vars(wrapper)["forward"] = wrapper._orig_mod
        yield


def _refill(container: Any, before: Any) -> None:
    if list(map(id, _contents(container))) != list(map(id, _contents(before))):
        container.clear()
        container.update(before) if isinstance(container, dict) else container.extend(before)


def _rewrite(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    if not same(memory, values):
        memory.copy_(values)
    if tensor.data_ptr() != memory.data_ptr():
        tensor.data = memory
