"""What all kernels share: the table, access to a block of a tensor, and the number formats.

Values travel as the integers that hold their bits, so that what is only copied stays bit for bit.
"""

import torch
import triton
import triton.language as tl

from lightning_sdr.noise.model.memory import mask_size

BLOCK = tl.constexpr(2048)
# A tensor's sums are made in at most this many parts, which each reader adds up in one order.
MOST_PARTS = tl.constexpr(256)
# Torch compares in the weights' own dtype.
_MASK_32, _MASK_B16, _MASK_16 = (
    tl.constexpr(torch.tensor(mask_size(dtype), dtype=dtype, device="cpu").item())
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
)

# The table has a row of int32 for each tensor. The first four columns are its `Geometry`.
WIDTH = tl.constexpr(13)
FAST, SLOW, SIZE, STRIDE, COUNT, EARLY, PADDING, PADDING_END = map(tl.constexpr, range(8))
FIRST_BLOCK, FIRST_TILE, FIRST_PART, PARTS, PART_LENGTH = map(tl.constexpr, range(8, 13))


@triton.jit
def own_block(table, owners):
    """Return this program's tensor and row, its first element, and how many lie from there on."""
    tensor = tl.load(owners + tl.program_id(0))
    row = table + tensor * WIDTH
    first = (tl.program_id(0) - tl.load(row + FIRST_BLOCK)) * BLOCK
    return tensor, row, first, tl.load(row + COUNT) - first


@triton.jit
def pointer(address, KIND: tl.constexpr, ALIGNED: tl.constexpr = False):
    typed = address.to(tl.pointer_type(tl.int32 if tl.float32 == KIND else tl.int16))
    return tl.multiple_of(typed, 16) if ALIGNED else typed


@triton.jit
def load(address, first, left, KIND: tl.constexpr):
    """Vector loads need to be unmasked, and the compiler must see that they are aligned."""
    at = tl.arange(0, BLOCK)
    if (left >= BLOCK) & (address & 15 == 0):
        bits = tl.load(pointer(address, KIND, True) + first + at)
    else:
        bits = tl.load(pointer(address, KIND) + first + at, at < left, 0)
    return bits


@triton.jit
def store(address, first, left, bits, KIND: tl.constexpr):
    at = tl.arange(0, BLOCK)
    if (left >= BLOCK) & (address & 15 == 0):
        tl.store(pointer(address, KIND, True) + first + at, bits)
    else:
        tl.store(pointer(address, KIND) + first + at, bits, at < left)


@triton.jit
def widen(bits, KIND: tl.constexpr):
    if tl.bfloat16 == KIND:
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(KIND, bitcast=True).to(tl.float32)
    return values


@triton.jit
def narrow(values, KIND: tl.constexpr):
    """Round to the nearest, and return the bits."""
    if tl.bfloat16 == KIND:  # By hand, as the interpreter's own cast truncates.
        wide = values.to(tl.int32, bitcast=True)
        nearest = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
        bits = tl.where(values == values, nearest, 0x7FC0).to(tl.int16)
    elif tl.float16 == KIND:
        bits = values.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        bits = values.to(tl.int32, bitcast=True)
    return bits


@triton.jit
def is_weight(values, KIND: tl.constexpr):
    """Whether they are not masks, as `memory.find_masks` has it."""
    limit = _MASK_16 if tl.float16 == KIND else _MASK_B16 if tl.bfloat16 == KIND else _MASK_32
    return tl.abs(values) < limit


@triton.jit
def weights_of(bits, KIND: tl.constexpr):
    """Return the values, with 0 for each mask."""
    values = widen(bits, KIND)
    return tl.where(is_weight(values, KIND), values, 0.0)


@triton.jit
def _unswapped(at, fast, slow):
    """Turn places in (any, slow, fast) into places in (any, fast, slow)."""
    at, fast, slow = at.to(tl.uint32), fast.to(tl.uint32), slow.to(tl.uint32)
    line = at // fast
    plane = line // slow
    return ((plane * fast + at - line * fast) * slow + line - plane * slow).to(tl.int32)


@triton.jit
def logical_places(row, first):
    """Return where the block's elements would lie if their tensor were contiguous."""
    places = first + tl.arange(0, BLOCK)
    slow = tl.load(row + SLOW)
    if slow > 1:
        places = _unswapped(places, tl.load(row + FAST), slow)
    return places


@triton.jit
def is_padding(row, places):
    return (places >= tl.load(row + PADDING)) & (places < tl.load(row + PADDING_END))


@triton.jit
def load_sigma(address, row, first, left, places):
    """A σ is contiguous, however its weights lie."""
    if tl.load(row + SLOW) == 1:
        bits = load(address, first, left, tl.float32)
    else:
        bits = tl.load(pointer(address, tl.float32) + places, tl.arange(0, BLOCK) < left, 0)
    return bits.to(tl.float32, bitcast=True)
