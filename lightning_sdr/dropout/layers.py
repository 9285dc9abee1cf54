"""The dropout layers. They differ only in where their probabilities come from."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr.dropout import dense, fused, sparse
from lightning_sdr.dropout.inputs import is_whole_batch
from lightning_sdr.dropout.probabilities import (
    Data,
    at_least_float32,
    checked_probabilities,
    data_probabilities,
    keep_probabilities,
    optimal_probabilities,
    uniform_probabilities,
    unit_norms,
)
from lightning_sdr.dropout.units import UNITS, split_axes

SAMPLERS = (None, "multinomial", "bernoulli")


def number_of_draws(p: float, k: int | None, n_units: int) -> int:
    return max(1, round(n_units * (1 - p))) if k is None else k


def lowest_chance(p: float, k: int | None, n_units: int) -> float:
    """Return the chance to be kept that gives a unit twice the variance of standard dropout.

    Without this floor, a feature that is small but matters would hardly ever be seen.
    """
    rate = p if k is None else max(0.0, 1 - k / n_units)
    return (1 - rate) / (1 + rate)


class SampledDropout(nn.Dropout):
    """What the layers share: k draws an example, from probabilities that a subclass gives."""

    def __init__(self, p: float, k: int | None, units: str | None, sampler: str | None) -> None:
        super().__init__(check_number("p", p, 0, 1))
        check_choice("units", units, UNITS)
        self.k = None if k is None else check_integer("k", k, 1)
        self.units = units
        self.sampler = sampler

    @property
    def sampler(self) -> str | None:
        """The sampler in use. `None` stands for the Bernoulli one."""
        return self._sampler or "bernoulli"

    @sampler.setter
    def sampler(self, sampler: str | None) -> None:
        check_choice("sampler", sampler, SAMPLERS)
        self._sampler = sampler

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sampler" not in state:  # A model that release 0.1.0 pickled whole.
            state = state | {"_sampler": state["sampler"], "_has_trained": True}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _is_bernoulli(self, x: Tensor, n_units: int) -> bool:
        return self.sampler == "bernoulli"

    def _fixed_probabilities(self, x: Tensor, n_units: int) -> Tensor | None:
        """Return the probabilities, or `None` to take them from the batch."""
        raise NotImplementedError

    def _record(self, probabilities: Tensor) -> None:
        pass

    def _probabilities(self, x: Tensor, fixed: Tensor | None) -> Tensor:
        probabilities = optimal_probabilities(unit_norms(x, self.units)) if fixed is None else fixed
        self._record(probabilities)
        return probabilities

    def _sparse_chances(self, x: Tensor, columns: Tensor, k: int, bernoulli: bool) -> Tensor:
        """Return what the sampler needs for each non-zero: pᵢ, or its chance to be kept."""
        chances = self._probabilities(x, self._fixed_probabilities(x, x.shape[1]))
        if bernoulli:
            chances = keep_probabilities(chances, k, lowest_chance(self.p, self.k, x.shape[1]))
        return chances[columns]

    @override
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0 or input.numel() == 0:
            return input
        if not input.is_floating_point():
            raise RefusalError(f"Dropout needs a floating-point input, got {input.dtype}.")
        if self.p == 1:
            return input * 0
        if input.layout != torch.strided:
            return self._forward_sparse(input)
        axes = split_axes(input.shape, self.units)
        k = number_of_draws(self.p, self.k, axes.n_units)
        bernoulli = self._is_bernoulli(input, axes.n_units)
        floor = lowest_chance(self.p, self.k, axes.n_units) if bernoulli else None
        fixed = self._fixed_probabilities(input, axes.n_units)
        if result := fused.try_dropout(input, axes, fixed, k, floor):
            self._record(result[1])
            return result[0]
        probabilities = self._probabilities(input, fixed).to(at_least_float32(input.dtype))
        if floor is None:
            mask = dense.multinomial_mask(probabilities, k, axes.n_rows)
        else:
            mask = dense.bernoulli_mask(probabilities, k, floor, axes.n_rows)
        return dense.apply_mask(input, mask, axes)

    def _forward_sparse(self, x: Tensor) -> Tensor:
        coo = sparse.as_coo(x)
        rows, columns = coo.indices()
        k = number_of_draws(self.p, self.k, x.shape[1])
        device = sparse.drawing_device(x)
        bernoulli = self._is_bernoulli(x, x.shape[1])
        chances = self._sparse_chances(coo, columns, k, bernoulli).to(device)
        if bernoulli:
            mask = sparse.sparse_bernoulli_mask(chances)
        else:
            mask = sparse.sparse_multinomial_mask(rows.to(device), chances, k)
        return sparse.apply_sparse_mask(x, coo, mask)

    @override
    def extra_repr(self) -> str:
        return f"p={self.p}, k={self.k}, units={self.units!r}, sampler={self.sampler!r}"


class EvolutionalDropout(SampledDropout):
    """Dropout that favours the units with the largest second moments in the current batch.

    Each process uses its own batch. As in `nn.Dropout`, p = 0 changes nothing and p = 1 gives
    zeros. Dense masks round each probability to a multiple of about 2⁻²⁹ or finer (2⁻¹⁶ for the
    Bernoulli sampler on a CPU), never to 0, and divide by that, so the mean stays exact.

    Where there is no whole batch to measure, as in a single row, in a nested tensor or under
    `vmap`, the layer is standard dropout. A unit with probability 0 passes unchanged, so that a
    zero-initialised layer learns. So does a batch with NaN or infinity, for loss scaling to skip.

    Backward keeps one or two bytes an element. On CUDA, Triton kernels do forward and backward in
    6 launches (Bernoulli: 5), without waiting for the device, and layouts other than contiguous
    and channels-last add a copy. Plain PyTorch takes about 30 launches, which `torch.compile`
    fuses. It serves MPS, float64, over 2²¹ units and about 2³¹ elements or more. Each form gives
    other masks from the same law.

    Args:
        p: The dropout rate. It sets k = round(d·(1 − p)) draws over d units.
        k: The number of draws, in place of the one that `p` implies.
        units: `"element"` is everything but the batch axis, and `"channel"` is axis 1; both have
            a mask for each example. `"last"` is the last axis, with a mask for each position, such
            as a token. By default `"last"` for 3-D input and `"element"` otherwise. Under
            `"element"`, a sequence's noise depends on its padding.
        sampler: `"multinomial"`, as in the paper, or `"bernoulli"` (also `None`), which keeps
            every unit with a chance of at least (1 − p)/(1 + p).

    Attributes:
        probabilities: Those of the latest training batch, one a unit; `None` before it.
    """

    def __init__(
        self,
        p: float = 0.5,
        *,
        k: int | None = None,
        units: str | None = None,
        sampler: str | None = "multinomial",
    ) -> None:
        super().__init__(p, k, units, sampler)
        self.probabilities: Tensor | None = None
        # Compiled activation checkpointing forbids side effects, so a compiled layer records its
        # probabilities only once the callback has set this.
        self._record_when_compiled = False
        # Whether `probabilities` is a compiled graph's output, which a CUDA graph will overwrite.
        self._borrowed = False
        self._has_trained = False

    @override
    def forward(self, input: Tensor) -> Tensor:
        if is_whole_batch(input):
            return super().forward(input)
        standard = torch.feature_dropout if self.units == "channel" else torch.dropout
        return standard(input, self.p, self.training)

    @override
    def _is_bernoulli(self, x: Tensor, n_units: int) -> bool:
        return x.numel() == n_units or super()._is_bernoulli(x, n_units)

    @override
    def _fixed_probabilities(self, x: Tensor, n_units: int) -> Tensor | None:
        is_single_row = x.numel() == n_units
        # Only the first batch can cause the warning, since an epoch's last one is often small.
        if not torch.compiler.is_compiling() and not self._has_trained:
            self._has_trained = True
            if is_single_row:
                warnings.warn(
                    "Evolutional dropout acts as standard dropout on batches of a single row, "
                    "which cannot show which units are large.",
                    stacklevel=1,
                )
        return uniform_probabilities(x, n_units) if is_single_row else None

    @override
    def _record(self, probabilities: Tensor) -> None:
        if not torch.compiler.is_compiling():
            # `nn.Module.__setattr__` would take a noticeable share of a fused call's time.
            self.__dict__.update(probabilities=probabilities, _borrowed=False)
        elif self._record_when_compiled:
            self.probabilities, self._borrowed = probabilities, True

    def _own_probabilities(self) -> None:
        """Copy what a compiled graph recorded. Call it before the next graph runs."""
        if self._borrowed and self.probabilities is not None:
            self._borrowed = False
            try:
                self.probabilities = self.probabilities.clone()
            except RuntimeError:  # A second graph in the same step has already overwritten them.
                self.probabilities = None


class MultinomialDropout(SampledDropout):
    """Dropout with fixed probabilities, for dense, COO and CSR input.

    The probabilities are saved in the `state_dict`, and stay float32 under `half()`. A sparse
    matrix comes back in its layout, with dropped entries as explicit zeros. Its masks have the
    dense law, and cost in proportion to its non-zeros. For MPS they are drawn on the CPU.

    Args:
        probabilities: One weight a unit, scaled here to sum to 1. `None` is uniform dropout.

    The other arguments are those of `EvolutionalDropout`.
    """

    probabilities: Tensor | None
    # A layer with no buffer yet must still know its device, to load probabilities onto it.
    _device = torch.device("cpu")

    def __init__(
        self,
        p: float = 0.5,
        *,
        probabilities: Tensor | Sequence[float] | None = None,
        k: int | None = None,
        units: str | None = None,
        sampler: str | None = "multinomial",
    ) -> None:
        super().__init__(p, k, units, sampler)
        checked = None if probabilities is None else checked_probabilities(probabilities)
        self.register_buffer("probabilities", checked)
        self._device = torch.empty(0).device
        self._keep: tuple[Tensor, tuple[int, float, int], Tensor] | None = None

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `half()` would round small probabilities to 0, and the others away from a sum of 1.
        before = self.probabilities
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        after = self.probabilities
        self._device = (fn(torch.empty(0, device=self._device)) if after is None else after).device
        if before is not None and after is not None and after.dtype.itemsize < 4:
            self.probabilities = before.to(after.device)
        return self

    @override
    def _fixed_probabilities(self, x: Tensor, n_units: int) -> Tensor:
        if self.probabilities is None:
            return uniform_probabilities(x, n_units)
        if len(self.probabilities) != n_units:
            raise RefusalError(
                f"probabilities has {len(self.probabilities)} entries, but an input of shape "
                f"{tuple(x.shape)} has {n_units} units under units={self.units!r}."
            )
        return self.probabilities

    @override
    def _sparse_chances(self, x: Tensor, columns: Tensor, k: int, bernoulli: bool) -> Tensor:
        n_units = x.shape[1]
        floor = lowest_chance(self.p, self.k, n_units)
        if self.probabilities is None:
            chance = min(1, max(floor, k / n_units)) if bernoulli else 1 / n_units
            device = sparse.drawing_device(x)
            return torch.full(columns.shape, chance, dtype=torch.float64, device=device)
        fixed = self._fixed_probabilities(x, n_units)
        if not bernoulli:
            return fixed[columns]
        # Finding the chances sorts all d probabilities, which a sparse step cannot afford.
        key = (k, floor, 0 if fixed.is_inference() else fixed._version)
        if self._keep is None or self._keep[0] is not fixed or self._keep[1] != key:
            self._keep = (fixed, key, keep_probabilities(fixed, k, floor))
        return self._keep[2][columns]


class DataDependentDropout(MultinomialDropout):
    """Dropout that favours the features with the largest second moments in a training set.

    Built without data, it is uniform until a `state_dict` gives it its probabilities.
    """

    @override
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(f"{prefix}probabilities")
        if self.probabilities is None and saved is not None:
            self.probabilities = torch.empty_like(saved, device=self._device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @classmethod
    def from_data(
        cls,
        x: Data,
        p: float = 0.5,
        *,
        k: int | None = None,
        units: str | None = None,
        sampler: str | None = "multinomial",
    ) -> Self:
        """Build the layer from a dense, COO or CSR tensor, or from an iterable of batches.

        A batch is a tensor, or a tuple or list that begins with one, as a DataLoader yields.
        """
        layer = cls(p, k=k, units=units, sampler=sampler)
        layer.probabilities = data_probabilities(x, units)
        return layer
