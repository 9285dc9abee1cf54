"""Wraps methods of single objects, and takes the wrappers off again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any


def wrap(stack: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Send calls of that method through `around(method, *args, **kwargs)` until `stack` closes."""
    method, shadowed = getattr(owner, name), vars(owner).get(name)
    active = True

    @wraps(method)
    def wrapper(receiver: object, /, *args: Any, **kwargs: Any) -> Any:
        if receiver is not owner:  # A deep copy of the owner has taken the wrapper along.
            return getattr(type(receiver), name)(receiver, *args, **kwargs)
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
