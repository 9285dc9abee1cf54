"""A parameter's values for a rule that cannot work on them where they lie."""

from torch import Tensor

from lightning_sdr._errors import RefusalError
from lightning_sdr.noise.model import lora, shards
from lightning_sdr.noise.model.memory import is_plain, plain_copy
from lightning_sdr.noise.model.selection import Slot


class WholeCopy:
    """Gathers FSDP2's shards, unwraps a tensor subclass, and adds a LoRA adapter's ΔW.

    Attributes:
        gathers: The rule needs more than this process's part.
        unwraps: The parameter is of a tensor subclass that keeps its values elsewhere.
    """

    def __init__(self, slot: Slot, reach: str) -> None:
        self._slot, split = slot, shards.split_axes(slot.parameter)
        whole_channels = split == {0} and slot.context.layout.input_axis > 0
        part_will_do = reach in ("element", "rms") or (reach == "channel" and whole_channels)
        self.gathers = bool(split) and (not part_will_do or slot.adapter is not None)
        self.unwraps = not is_plain(shards.local(slot.parameter))
        self.is_needed = self.gathers or self.unwraps or slot.adapter is not None

    def gather(self, part: Tensor) -> Tensor:
        like = self._slot.parameter
        return shards.gathered(shards.sharded_like(part, like)) if self.gathers else part

    def own_part(self, whole: Tensor) -> Tensor:
        return shards.shard_of(whole, self._slot.parameter) if self.gathers else whole

    def make(self, part: Tensor, *, merged: bool = True) -> tuple[Tensor, Tensor | None]:
        """Return the copy, and the ΔW that it includes."""
        whole, adapter = plain_copy(self.gather(part)), self._slot.adapter
        if adapter is None or not merged:
            return whole, None
        delta = lora.delta(adapter)
        return whole.add_(delta), delta

    def clone_of_subclass(self, wrapped: Tensor) -> Tensor:
        """Only a copy of the subclass itself brings its values back bit for bit."""
        try:
            plain_copy(wrapped.copy_(clone := wrapped.clone()))
        except Exception as error:
            raise RefusalError(
                f"{self._slot.name!r} is of the tensor subclass {type(wrapped).__name__}, which "
                f"cannot be copied and restored ({error}); name it in exclude."
            ) from error
        return clone
