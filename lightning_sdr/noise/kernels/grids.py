"""The arithmetic of `rules.grids`, with each rounding that torch makes on the way.

`top` is 2^(bits − 1).
"""

import triton
import triton.language as tl

from lightning_sdr.noise.kernels.blocks import narrow, widen

# Adding it leaves no bits for a fraction, which rounds half to even.
_WHOLE = tl.constexpr(1.5 * 2**23)
_HALF_MAX = tl.constexpr(65504.0)


@triton.jit
def span_of(top, GRID: tl.constexpr):
    return top - 0.5 if GRID == "torchao" else top


@triton.jit
def scales_of(largest, top, GRID: tl.constexpr, KIND: tl.constexpr):
    """Return the scales, and the factors that put weights into their units."""
    ones = tl.full(largest.shape, 1.0, tl.float32)
    if GRID == "torchao":
        scales = widen(narrow(tl.div_rn(largest, ones * span_of(top, GRID)), KIND), KIND)
        scales = tl.maximum(scales, 2.0**-14 if tl.float16 == KIND else 2.0**-126)
        inverse = widen(narrow(tl.div_rn(ones, scales), KIND), KIND)
    else:
        exact = tl.div_rn(largest, ones * -top)
        exact = tl.minimum(tl.maximum(exact, -_HALF_MAX), _HALF_MAX)
        scales = exact.to(tl.float16).to(tl.float32)
        inverse = tl.where(scales == 0, 0.0, tl.div_rn(ones, exact))
    return scales, inverse


@triton.jit
def levels_of(values, inverse, top, GRID: tl.constexpr, KIND: tl.constexpr):
    """Return the values in units of their scales, and the nearest levels."""
    scaled = values * inverse
    if GRID == "torchao":
        scaled = widen(narrow(scaled, KIND), KIND)
    # Clamped first, or ptxas may fuse the product into the sum below and skip a rounding.
    clamped = tl.minimum(tl.maximum(scaled, -top), top - 1)
    if GRID == "torchao":
        levels = (clamped + _WHOLE) - _WHOLE
    else:
        levels = tl.floor(clamped + (top + 0.5)) - top
    return scaled, levels
