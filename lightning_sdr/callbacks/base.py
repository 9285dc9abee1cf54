"""A callback base that both spellings of Lightning accept."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, NoReturn

from lightning.pytorch import Callback

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:

    class _OtherCallback:
        pass

else:
    from pytorch_lightning import Callback as _OtherCallback


class PortableCallback(Callback, _OtherCallback):
    """Each package's Trainer checks for its own `Callback` class."""

    def on_init_end(self, *_: object, **__: object) -> NoReturn:
        """Only Hugging Face's Trainer calls this and `on_train_begin`."""
        raise TypeError(
            f"{type(self).__name__} is a callback for Lightning's Trainer. With Hugging Face's, "
            "use lightning_sdr.integrations.transformers.WeightNoiseCallback(rule) for weight "
            "noise, and lightning_sdr.inject_evolutional_dropout(model) for dropout."
        )

    on_train_begin = on_init_end
