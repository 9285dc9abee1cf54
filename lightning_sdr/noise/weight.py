"""One parameter's draw in plain PyTorch. This form runs on every device, for every rule."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed, generator_states, seeded_global_generator
from lightning_sdr.noise.context import WeightContext
from lightning_sdr.noise.epsilon import in_pieces
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import find_masks, norm, plain_copy, wide
from lightning_sdr.noise.model.selection import Slot
from lightning_sdr.noise.model.whole import WholeCopy
from lightning_sdr.noise.rules.base import AdditiveNoise, NoiseRule

_Method = Callable[[Tensor, WeightContext], Tensor | None]


def same(left: Tensor, right: Tensor) -> bool:
    """NaN equals NaN here, as a mask may be one."""
    # A CPU compares one element at a time, so eight bytes at once take half as long.
    fits = all(
        t.is_contiguous() and not (t.nbytes % 8 or t.storage_offset()) for t in (left, right)
    )
    if fits and torch.equal(left.view(-1).view(torch.int64), right.view(-1).view(torch.int64)):
        return True
    return torch.equal(left, right) or torch.allclose(left, right, 0, 0, equal_nan=True)


class Weight:
    """Call its methods inside `untracked()`.

    Their lines are in an order in which an interrupt between any two leaves μ within reach.

    Attributes:
        mean: μ while a draw is `held` in the parameter, and afterwards μ as it `was_kept`.
        drawn: A copy of the latest draw, once that is complete.
        is_random: The rule has used random numbers for it.
        absorbed: A write to a draw has moved μ.
    """

    def __init__(self, slot: Slot, rule: NoiseRule) -> None:
        self.slot, self.context, self.rule = slot, slot.context, rule
        self.whole = WholeCopy(slot, rule.reach)
        self.is_dtensor = shards.local(slot.parameter) is not slot.parameter
        self.shared_by = shards.shard_groups(slot.parameter)
        make = self.whole.clone_of_subclass if self.whole.unwraps else torch.empty_like
        self.mean: Tensor = make(self.live())
        self.drawn: Tensor | None = None
        self.held = self.was_kept = self.absorbed = False
        self.is_trained = slot.parameter.requires_grad
        self.is_random = isinstance(rule, AdditiveNoise)
        # FSDP2 may leave a process an empty shard, which only takes part in collective sums.
        self.is_idle = not (self.mean.numel() or self.whole.gathers or rule.reach == "rms")
        self._room_for_draw: Tensor | None = None
        self._prepare_state()

    def _prepare_state(self) -> None:
        """Make the rule's state, or bring it to the parameter's device and sharding."""
        slot, context, parameter = self.slot, self.context, self.slot.parameter
        context.shared_by, context.padding_row = (), slot.padding_row
        on_shards = bool(self.shared_by) and not self.whole.gathers
        if slot.on_shards and not on_shards:
            slot.started = slot.on_shards = False
        if not slot.started and self.rule.uses("initial_state"):
            whole = self._unmasked(self.unwrapped(shards.gathered(parameter.detach())))
            with self._seeded_alike("state"):
                context.state = dict(self.rule.initial_state(whole, context))
        slot.started = True
        state = context.state if slot.on_shards else self.rule.complete_state(context.state)
        context.state = {key: value.to(parameter.device) for key, value in state.items()}
        if (step := context.state.get("squared_step")) is not None:
            # No optimiser moves a frozen parameter, so no step can bound its noise.
            step.nan_to_num_(posinf=0) if self.is_trained else step.fill_(torch.inf)
        if not on_shards:
            return
        for key, value in () if slot.on_shards else context.state.items():
            context.state[key] = shards.shard_of(value, parameter) if value.dim() else value
        slot.on_shards, context.shared_by = True, self.shared_by
        if slot.padding_row is not None:
            row = slot.padding_row - shards.first_local_row(parameter)
            context.padding_row = row if 0 <= row < len(self.mean) else None

    def live(self) -> Tensor:
        """Return the parameter, or this process's shard, wherever it now is in memory."""
        parameter = self.slot.parameter
        return (shards.local(parameter) if self.is_dtensor else parameter).detach()

    def values(self) -> Tensor:
        """Return the live values, comparable with the copies even after a change of dtype."""
        return self.unwrapped(self.live()).to(self.mean.device, self.mean.dtype)

    def unwrapped(self, tensor: Tensor) -> Tensor:
        return plain_copy(tensor) if self.whole.unwraps else tensor

    def keep(self) -> None:
        self.drawn = None
        self.mean.copy_(self.live())
        self.held = self.was_kept = True

    def perturb(self) -> None:
        seed, device = derive_seed(self.context.clock.draw, self.context.name), self.mean.device
        spared_row = self.context.padding_row if self.rule.spares_padding else None
        with seeded_global_generator(seed, device):
            before = None if self.is_random else generator_states(device)
            self._apply(self.rule.perturb, spared_row=spared_row)
            self.is_random = before is None or generator_states(device) != before

    def deploy(self) -> None:
        # The seed follows from the name alone, so that what is evaluated is what ships.
        with seeded_global_generator(derive_seed("deploy", self.context.name), self.mean.device):
            self._apply(self.rule.deploy)

    def copy_draw(self) -> None:
        if self._room_for_draw is None:
            self._room_for_draw = torch.empty_like(self.values())
        self.drawn = self._room_for_draw.copy_(self.values())

    def drop_draw(self) -> None:
        self.drawn = self._room_for_draw = None

    def is_changed(self) -> bool:
        """Whether somebody has written to the draw. This waits for the device."""
        return self.drawn is not None and not same(self.values(), self.drawn)

    def absorb(self) -> None:
        """Add to μ whatever was added to the draw. The other elements keep their bits."""
        if (drawn := self.drawn) is None or not self.is_changed():
            return
        self.drawn, self.absorbed = None, True
        written, mean = self.values(), self.unwrapped(self.mean)
        if not same(written, mean):  # Otherwise somebody has copied μ back already.
            noise = (drawn.to(wide(mean.dtype)) - mean).nan_to_num_(0, 0, 0)
            self.mean.copy_(torch.where(written == drawn, mean, (written - noise).to(mean.dtype)))
        self.drawn = drawn

    def adopt(self) -> None:
        """Take values that were loaded into the draw for μ, unless they are the draw's own."""
        if (drawn := self.drawn) is not None:
            written, self.drawn = self.values(), None
            self.mean.copy_(torch.where(written == drawn, self.unwrapped(self.mean), written))
            self.live().copy_(self.mean)

    def put_back(self) -> None:
        drawn, self.drawn = self.drawn, None
        self.live().copy_(self.mean)
        self.held, self.drawn = False, drawn

    def shown(self) -> Tensor:
        """Return μ as the rule sees it, for reading only."""
        mean = self.mean.detach() if self.held else self.live()
        return self._unmasked(self.whole.make(mean)[0] if self.whole.is_needed else mean)

    def _unmasked(self, values: Tensor) -> Tensor:
        return values if (masks := find_masks(values)) is None else values.masked_fill(masks, 0)

    def _apply(
        self, method: _Method, *, spared_row: int | None = None, merged: bool = True
    ) -> None:
        """Let one of the rule's methods change the parameter, but for its masks and that row."""
        if self.is_idle:
            return
        live, on_a_copy = self.live(), self.whole.is_needed
        values, delta = self.whole.make(live, merged=merged) if on_a_copy else (live, None)
        masks = find_masks(values)
        shown = values if masks is None else values.masked_fill(masks, 0)
        spared = None if spared_row is None else shown[spared_row].clone()
        result = method(shown, self.context)
        if result is not None and result is not shown:
            shown.copy_(_checked(result, shown, self.context.name))
        if spared is not None:
            shown[spared_row] = spared
        if masks is not None:
            values.copy_(torch.where(masks, values, shown))
        if on_a_copy:
            live.copy_(self.whole.own_part(values if delta is None else values - delta))

    def gradient(self) -> Tensor | None:
        gradient = self.slot.parameter.grad
        return shards.local(gradient) if gradient is not None and self.is_dtensor else gradient

    def gradient_size(self) -> Tensor | None:
        """Return a number that is finite if the gradient is, or None if there is none."""
        return None if (gradient := self.gradient()) is None else norm(gradient.to_dense())

    def correct_gradient(self) -> None:
        if self.is_idle or (gradient := self.gradient()) is None or gradient.is_sparse:
            return
        whole = self.whole.gather(gradient)
        self.rule.correct_gradient(self.shown(), whole, self.context)
        if self.whole.gathers:
            gradient.copy_(self.whole.own_part(whole))

    def update(self, scale: float | Tensor) -> None:
        gradient = self.gradient()
        if gradient is None and self.rule.stores_sigma:
            gradient = torch.zeros_like(self.values())
        if gradient is not None and not self.is_idle:
            with self._seeded_alike("update"):
                unscaled = self.whole.gather(gradient).to_dense() / scale
                self.rule.update(self.shown(), unscaled, self.context)

    def measure_step(self) -> None:
        """Store this part's share of the mean square by which the optimiser has moved it."""
        if not (self.was_kept and "squared_step" in self.context.state):
            return
        before = self.drawn if self.held and self.drawn is not None else self.unwrapped(self.mean)
        total = 0.0
        for now, then in in_pieces(self.values(), before):
            step = (now - then).to(wide(now.dtype)).flatten()
            if not math.isfinite(squares := float(step @ step)):  # A mask has no step.
                squares = float(norm(step.nan_to_num_(0, 0, 0)).square())
            total += squares
        if total:  # A tensor that sat this step out keeps the size of its last one.
            self.context.state["squared_step"].fill_(total / self.context.shape.numel())

    def after_step(self) -> None:
        with self._seeded_alike("after step"):
            self._apply(self.rule.after_step, merged=False)

    def _seeded_alike(self, purpose: str) -> AbstractContextManager[None]:
        """What lasts beyond a draw must come out the same on every process."""
        clock = self.context.clock
        seed = derive_seed(clock.seed, purpose, self.context.name, clock.step)
        return seeded_global_generator(seed, self.mean.device)


def _checked(result: object, weight: Tensor, name: str) -> Tensor:
    if isinstance(result, Tensor) and result.shape == weight.shape:
        return result
    got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
    raise RefusalError(
        f"The rule must return a tensor of shape {tuple(weight.shape)} for {name!r}, "
        f"or None after changing it in place; got {got}."
    )
