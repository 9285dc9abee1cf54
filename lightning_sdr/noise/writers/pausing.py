"""Puts a draw aside while somebody works on μ."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from lightning_sdr._versions import is_older
from lightning_sdr.noise.engine import Engine, Ids
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import untracked
from lightning_sdr.noise.weight import Weight, same

_ONE_COUNTER_AT_A_TIME = is_older("torch", "2.7")


class _Bookmark:
    """Brings back a plain draw, with any write to it, as long as μ has not moved meanwhile."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weight
        self._drawn = self._written = weight.values().clone()
        self._mean = self._mean_afterwards = weight.mean.clone()
        if weight.drawn is not None and weight.is_changed():
            self._drawn = weight.drawn.clone()

    def note_mean(self) -> None:
        """Call it once μ is back, as that has gained what was written to the draw."""
        if self._drawn is not self._written:
            self._mean_afterwards = self._weight.mean.clone()

    def still_fits(self) -> bool:
        return same(self._weight.values(), self._weight.unwrapped(self._mean_afterwards))

    def go_back(self) -> None:
        self._weight.keep()
        self._weight.live().copy_(self._written)
        self._weight.mean.copy_(self._mean)
        self._weight.drawn = self._drawn


def _versions_of(parameters: tuple[Tensor, ...]) -> ExitStack:
    """Return a context whose end sets autograd's version counters back to what they are now."""
    stack = ExitStack()
    for some in parameters if _ONE_COUNTER_AT_A_TIME else [parameters]:
        stack.enter_context(_unsafe_preserve_version_counter(some))
    return stack


@untracked()
def pause(engine: Engine, ids: Ids) -> Callable[[], None]:
    """Put μ back for a while. The result repeats the draw, around whatever μ is by then."""
    for bank in engine.holding(ids)[0]:
        if bank.changed():
            engine.unfuse(bank)
    banks, weights = engine.holding(ids)
    # A user's rule is not asked twice for one draw, and a write to it may still be taken back.
    can_repeat = engine.is_deployed and not any(map(Weight.is_changed, weights))
    bookmarks = {} if can_repeat else {weight: _Bookmark(weight) for weight in weights}
    held = tuple(w.slot.parameter for w in (*weights, *(w for b in banks for w in b.weights)))
    # A graph from before the pause is valid again after it, and one from within it is not.
    versions, which_draw = _versions_of(held), (engine.clock.draw, engine.is_deployed)
    engine.restore(ids)
    for bookmark in bookmarks.values():
        bookmark.note_mean()

    @untracked()
    def resume() -> None:
        if not held or any(engine.holding(paused := set(map(id, held)))):
            return
        engine.refresh()
        engine.clock.draw, engine.is_deployed = which_draw
        banks, weights = engine.reached(paused)
        unmoved = all(weight in bookmarks and bookmarks[weight].still_fits() for weight in weights)
        # A new draw may need sums over all processes, so they must decide alike.
        anew = shards.any_process(engine.shared_by, not unmoved)
        with versions:
            engine.hold(banks, weights if anew else [])
            for weight in () if anew else weights:
                bookmarks[weight].go_back()
            engine.hooks.follow_means()

    return resume
