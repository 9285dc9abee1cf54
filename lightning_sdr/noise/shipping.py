"""A model as it is evaluated, saved and left: rounded, and with BatchNorm's statistics there."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from lightning_sdr.noise import exact
from lightning_sdr.noise.batch_norm import statistics
from lightning_sdr.noise.batch_norm.calls import Measured, copies_of
from lightning_sdr.noise.model import derived
from lightning_sdr.noise.step import Step
from lightning_sdr.noise.writers import replicas


def _measure(steps: Sequence[Step]) -> Measured:
    running = [step.norms for step in steps if step.is_running]
    return {layer: own for norms in running for layer, own in norms.measure().items()}


@contextmanager
def as_shipped(steps: Sequence[Step], *, in_state_dict: bool = False) -> Iterator[None]:
    """Hold the rounded weights of all of a model's callbacks, and BatchNorm's statistics there."""
    with ExitStack() as stack:
        for step in steps:
            if step.rounds_evaluation:
                stack.enter_context(step.holding(None, in_state_dict=in_state_dict))
        measured = _measure(steps)
        for step in steps:
            stack.enter_context(step.norms.noting_what_training_left())
        stack.enter_context(statistics.swapped_in(measured))
        yield


def interrupt_run(steps: Sequence[Step]) -> None:
    """Leave the exact weights, but with statistics that fit those that would ship."""
    if any(step.norms.calls and not step.norms.calls.needs_all_processes for step in steps):
        with as_shipped(steps):
            measured = copies_of(layer for step in steps for layer in step.norms.layers)
        for step in steps:
            step.norms.note_what_training_left()
        statistics.write(measured)


def end_run(steps: Sequence[Step], wrapped: object, *, measure: bool = True) -> None:
    """Leave the model as `as_shipped` shows it. `wrapped` is the model inside DDP, if it is."""
    for step in steps:
        step.refuse_written_back(final=True)
        if step.rounds_evaluation:
            step.unship()
            step.ship()
            exact.warn_unless_stable(step.engine)
        for module in derived.hooked_modules(step.engine.model):
            derived.recompute_weight(module)
    statistics.write(_measure(steps) if measure else {})
    for step in steps:
        if measure:
            step.norms.end_run()
        # The first process's are the ones that validation showed, and that checkpoints hold.
        if step.norms.calls and (processes := replicas.replicas_of(wrapped)) is not None:
            for buffer in (b for layer in step.norms.layers for b in layer.buffers(False)):
                replicas.copy_from_first(buffer, processes)
        step.release()
