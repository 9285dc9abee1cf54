"""A callback base that both spellings of Lightning accept."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from lightning.pytorch import Callback

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    PortableCallback = Callback
else:
    import pytorch_lightning

    class PortableCallback(Callback, pytorch_lightning.Callback):
        """Each package's Trainer checks for its own `Callback` class."""


def is_a(instance: object, class_name: str) -> bool:
    # By name, as `lightning.pytorch` and `pytorch_lightning` each have their own classes.
    return any(cls.__name__ == class_name for cls in type(instance).__mro__)
