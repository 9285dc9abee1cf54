"""Lightning evaluates, saves and ends at the weights and statistics that will ship."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_sdr import _patches
from lightning_sdr._names import is_a
from lightning_sdr.callbacks import internals
from lightning_sdr.callbacks.base import PortableCallback
from lightning_sdr.callbacks.shared import NoiseCallback
from lightning_sdr.noise.shipping import as_shipped, end_run
from lightning_sdr.noise.step import Step

# A checkpoint's key for the exact weights of `WeightAveraging`, whose `state_dict` is rounded.
_EXACT_AVERAGE = "exact_average"
# Where `WeightAveraging` puts the module's own weights.
_CURRENT_WEIGHTS = "current_model_state"


def steps_of(trainer: Trainer) -> list[Step]:
    return [c._step for c in internals.callbacks_of(trainer) if isinstance(c, NoiseCallback)]


def rounding_callbacks(trainer: Trainer) -> list[Any]:
    callbacks = internals.callbacks_of(trainer)
    return [c for c in callbacks if isinstance(c, NoiseCallback) and c.rule.uses("deploy")]


def _averaging(trainer: Trainer) -> Callback | None:
    return next((c for c in internals.callbacks_of(trainer) if is_a(c, "WeightAveraging")), None)


class ShippedEvaluation(PortableCallback):
    """Stands first among the callbacks for one validation, test or prediction.

    It begins with the first batch, after a weight average or an optimiser has swapped in its own
    weights, and ends before they swap back and before a checkpoint is saved.
    """

    def __init__(self) -> None:
        self._holding: ExitStack | None = None

    @classmethod
    def join(cls, trainer: Trainer) -> None:
        callbacks = internals.callbacks_of(trainer)
        if not any(isinstance(callback, cls) for callback in callbacks):
            internals.set_callbacks(trainer, [cls(), *callbacks])

    def _hold(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._holding is None:
            self._holding = ExitStack()
            self._holding.enter_context(as_shipped(steps_of(trainer)))

    def _release(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.remove_callback(trainer, self)
        if self._holding is not None:
            self._holding.close()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _hold
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_exception = _release


def wrap_saving(trainer: Trainer) -> None:
    """A save of weights alone calls no callback, so this wraps the Trainer's method for good."""
    owner, name = internals.checkpoint_maker(trainer)
    if not hasattr(getattr(owner, name), "__wrapped__"):
        _patches.wrap(ExitStack(), owner, name, partial(_shipped_checkpoint, trainer))


@contextmanager
def _for_saving(steps: list[Step]) -> Iterator[None]:
    with steps[0].exact(), as_shipped(steps, in_state_dict=True):
        yield


def _shipped_checkpoint(
    trainer: Trainer, make: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    steps = [step for step in steps_of(trainer) if step.model is trainer.lightning_module]
    changes = any(step.changes_what_ships for step in steps)
    # Around all of the hooks, as some make the `state_dict` anew.
    with _for_saving(steps) if changes else nullcontext():
        checkpoint = make(*args, **kwargs)
        # A save of weights alone would lose the grid and the exact weights.
        if "callbacks" not in checkpoint and (rounding := rounding_callbacks(trainer)):
            checkpoint["callbacks"] = {one.state_key: one.state_dict() for one in rounding}
        averaging = _averaging(trainer) if _CURRENT_WEIGHTS in checkpoint else None
        if changes:
            key = _CURRENT_WEIGHTS if averaging else "state_dict"
            checkpoint[key] = copy.deepcopy(checkpoint[key])
    if changes and averaging:
        checkpoint[_EXACT_AVERAGE] = checkpoint["state_dict"]
        # A finished fit has left the average in the model.
        checkpoint["state_dict"] = checkpoint[_CURRENT_WEIGHTS]
        if any(step.is_running for step in steps):
            checkpoint["state_dict"] = _shipped_average(trainer, averaging, steps)
    return checkpoint


def _shipped_average(trainer: Trainer, averaging: Callback, steps: list[Step]) -> dict[str, Any]:
    with steps[0].exact():
        internals.swap_in_average(averaging, trainer.lightning_module)
        try:
            with _for_saving(steps):
                return copy.deepcopy(trainer.strategy.lightning_module_state_dict())
        finally:
            internals.swap_in_average(averaging, trainer.lightning_module)


def resume_average(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Give `WeightAveraging` its exact weights, whether it has read the checkpoint yet or not."""
    if (averaging := _averaging(trainer)) and _EXACT_AVERAGE in checkpoint:
        checkpoint["state_dict"] = checkpoint[_EXACT_AVERAGE]
        internals.load_average(averaging, checkpoint[_EXACT_AVERAGE])


def end_after_all_hooks(trainer: Trainer) -> None:
    """The strategy's `on_train_end` comes last, when any weight average is in the model."""

    def end(on_train_end: Callable[[], None]) -> None:
        once.close()
        end_run(steps_of(trainer), trainer.strategy.model)
        on_train_end()

    _patches.wrap(once := ExitStack(), trainer.strategy, "on_train_end", end)
