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
