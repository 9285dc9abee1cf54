"""Wraps methods of single objects, and takes the wrappers off again."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any

from torch.optim import Optimizer

_FRAMEWORKS = ("torch.optim.", "lightning.", "pytorch_lightning.")


def own_methods(optimizer: Optimizer) -> Iterator[str]:
    """Yield the public methods that are not torch's: any of them may write to the weights."""
    for name in dir(type(optimizer)):
        if not name.startswith("_") and (name == "step" or not hasattr(Optimizer, name)):
            method = inspect.getattr_static(type(optimizer), name)
            if inspect.isfunction(method) and not method.__module__.startswith(_FRAMEWORKS):
                yield name


def wrap(stack: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Send calls of that method through `around(method, *args, **kwargs)` until `stack` closes."""
    method, shadowed = getattr(owner, name), vars(owner).get(name)
    active = True

    @wraps(method)
    def wrapper(_: object, *args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if active else method(*args, **kwargs)

    # A bound method, as learning-rate schedulers wrap `step` in turn and expect one.
    bound = vars(owner)[name] = MethodType(wrapper, owner)

    def unwrap() -> None:
        nonlocal active
        active = False
        if vars(owner).get(name) is bound:
            del vars(owner)[name]
            vars(owner).update({} if shadowed is None else {name: shadowed})

    stack.callback(unwrap)
