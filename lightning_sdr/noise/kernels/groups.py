"""Work on whole groups of weights: output channels, or those that share a scale.

A program owns a tile of groups, and walks along them `SPAN` weights at a time. Its loads are
vectors along the "rows" or across the "columns" of that tile, and single in "any" other case.
"""

import triton
import triton.language as tl

from lightning_sdr.noise.kernels import blocks, grids
from lightning_sdr.noise.kernels.blocks import BLOCK, COUNT, FIRST_TILE, SIZE, STRIDE, WIDTH
from lightning_sdr.noise.rules.analog import NO_SPREAD

# Where this many neighbours share their group, its figure is read and worked on once.
RUN = tl.constexpr(8)
_NO_SPREAD = tl.constexpr(NO_SPREAD)


@triton.jit
def in_runs(row):
    return (tl.load(row + STRIDE) == 1) & (tl.load(row + SIZE) % RUN == 0)


@triton.jit
def figures_of(address, row, first, left, STEP: tl.constexpr, KIND: tl.constexpr):
    """Return the figure that `measure` left for the group of every `STEP`th weight of a block."""
    at = tl.arange(0, BLOCK // STEP) * STEP
    places = (first + at).to(tl.uint32)
    size, stride = tl.load(row + SIZE).to(tl.uint32), tl.load(row + STRIDE).to(tl.uint32)
    if STEP == 1:
        line = places // stride
        group = line // size * stride + places - line * stride
    else:
        group = places // size
    bits = tl.load(blocks.pointer(address, KIND) + group.to(tl.int32), at < left, 0)
    return blocks.widen(bits, KIND)


@triton.jit
def repeated(by_run):
    return tl.reshape(tl.broadcast_to(by_run[:, None], (BLOCK // RUN, RUN)), (BLOCK,))


@triton.jit
def figure_for_each(address, row, first, left):
    if in_runs(row):
        figures = repeated(figures_of(address, row, first, left, RUN, tl.float32))
    else:
        figures = figures_of(address, row, first, left, 1, tl.float32)
    return figures


@triton.jit
def bound_of(total, squares, count, clip):
    """Return `clip` standard deviations, or infinity for weights that are all equal."""
    count = tl.full(total.shape, 1.0, tl.float32) * count
    about_mean = squares - tl.div_rn(total * total, count)
    variance = tl.div_rn(about_mean, count - 1)
    return tl.where(about_mean > squares * _NO_SPREAD, tl.sqrt_rn(variance) * clip, float("inf"))


@triton.jit
def _forms(row, addresses, KIND: tl.constexpr):
    """Say whether "rows", and whether "columns", will do for tensors at these or-ed addresses."""
    vector: tl.constexpr = 128 // KIND.primitive_bitwidth
    aligned, stride = addresses & 15 == 0, tl.load(row + STRIDE)
    rows = aligned & (stride == 1) & (tl.load(row + SIZE) % vector == 0)
    return rows, aligned & (stride % vector == 0)


@triton.jit
def _own_groups(row, SPAN: tl.constexpr):
    first = (tl.program_id(0) - tl.load(row + FIRST_TILE)) * (BLOCK // SPAN)
    return first + tl.arange(0, BLOCK // SPAN), tl.load(row + COUNT) // tl.load(row + SIZE)


@triton.jit
def _tile(address, row, FORM: tl.constexpr, SPAN: tl.constexpr, KIND: tl.constexpr):
    """Return where each group begins, whether it exists, and the groups' size and stride.

    Rounding down what is a multiple already shows the compiler that it may use vectors.
    """
    vector: tl.constexpr = 128 // KIND.primitive_bitwidth
    group, groups = _own_groups(row, SPAN)
    size, stride = tl.load(row + SIZE), tl.load(row + STRIDE)
    if FORM == "rows":
        size, stride = size // vector * vector, tl.full((), 1, tl.int32)
        starts = group * size
    else:
        if FORM == "columns":
            groups, stride = groups // vector * vector, stride // vector * vector
        starts = group // stride * (size * stride) + group % stride
    pointers = blocks.pointer(address, KIND, FORM != "any") + starts
    return pointers[:, None], (group < groups)[:, None], size, stride


@triton.jit
def _largest(
    starts, exists, size, stride, SIGNED: tl.constexpr, SPAN: tl.constexpr, KIND: tl.constexpr
):
    """Return each group's largest magnitude. If `SIGNED`, it has the sign of the first such."""
    best = tl.zeros((BLOCK // SPAN, SPAN), tl.int64 if SIGNED else tl.float32)
    done = 0
    while done < size:
        along = done + tl.arange(0, SPAN)[None, :]
        values = blocks.weights_of(
            tl.load(starts + along * stride, exists & (along < size), 0), KIND
        )
        if SIGNED:  # From the top: the magnitude, how early it comes, and the sign.
            keys = tl.abs(values).to(tl.int32, bitcast=True).to(tl.int64) << 32
            keys += ((0x7FFFFFFF - along).to(tl.int64) << 1) + (values < 0).to(tl.int64)
            best = tl.maximum(best, keys)
        else:
            best = tl.maximum(best, tl.abs(values))
        done += SPAN
    if SIGNED:
        key = tl.max(best, 1)
        magnitude = (key >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        largest = tl.where(key & 1 == 1, -magnitude, magnitude)
    else:
        largest = tl.max(best, 1)
    return largest


@triton.jit
def _measure(
    address,
    row,
    clip,
    FIGURE: tl.constexpr,
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    KIND: tl.constexpr,
):
    starts, exists, size, stride = _tile(address, row, FORM, SPAN, KIND)
    if FIGURE == "channel rms" or FIGURE == "bound":
        total = tl.zeros((BLOCK // SPAN, SPAN), tl.float32)
        squares = tl.zeros((BLOCK // SPAN, SPAN), tl.float32)
        done = 0
        while done < size:
            along = done + tl.arange(0, SPAN)[None, :]
            bits = tl.load(starts + along * stride, exists & (along < size), 0)
            values = blocks.weights_of(bits, KIND)
            total += values
            squares += values * values
            done += SPAN
        if FIGURE == "bound":
            figures = bound_of(tl.sum(total, 1), tl.sum(squares, 1), size, clip)
        else:
            figures = tl.sqrt_rn(tl.sum(squares, 1) / size)
    else:
        figures = _largest(starts, exists, size, stride, FIGURE == "signed", SPAN, KIND)
    return figures


@triton.jit
def measure(
    table,
    owners,
    weights,
    figures,
    clip,
    FIGURE: tl.constexpr,
    STORED: tl.constexpr,
    SPAN: tl.constexpr,
    KIND: tl.constexpr,
):
    """Store a figure for each group: its "bound" for clipping, or what a variant's draw needs."""
    tensor = tl.load(owners + tl.program_id(0))
    row, address = table + tensor * WIDTH, tl.load(weights + tensor)
    rows, columns = _forms(row, address, KIND)
    if rows:
        found = _measure(address, row, clip, FIGURE, "rows", SPAN, KIND)
    elif columns:
        found = _measure(address, row, clip, FIGURE, "columns", SPAN, KIND)
    else:
        found = _measure(address, row, clip, FIGURE, "any", SPAN, KIND)
    group, groups = _own_groups(row, SPAN)
    target = blocks.pointer(tl.load(figures + tensor), STORED) + group
    tl.store(target, blocks.narrow(found, STORED), group < groups)


@triton.jit
def _correct(
    mean,
    gradient,
    row,
    top,
    GRID: tl.constexpr,
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    KIND: tl.constexpr,
):
    starts, exists, size, stride = _tile(mean, row, FORM, SPAN, KIND)
    slopes, exists, size, stride = _tile(gradient, row, FORM, SPAN, KIND)
    largest = _largest(starts, exists, size, stride, GRID == "signed", SPAN, KIND)
    inverse = grids.scales_of(largest, top, GRID, KIND)[1][:, None]
    magnitude = tl.abs(largest)[:, None]

    total = tl.zeros((BLOCK // SPAN, SPAN), tl.float32)
    ties = tl.zeros((BLOCK // SPAN, SPAN), tl.int32)
    done = 0
    while done < size:
        along = done + tl.arange(0, SPAN)[None, :]
        within = exists & (along < size)
        values = blocks.weights_of(tl.load(starts + along * stride, within, 0), KIND)
        slope = blocks.widen(tl.load(slopes + along * stride, within, 0), KIND)
        scaled, levels = grids.levels_of(values, inverse, top, GRID, KIND)
        total += (levels - scaled) * slope
        ties += (within & (tl.abs(values) == magnitude)).to(tl.int32)
        done += SPAN
    share = (tl.sum(total, 1) / (tl.maximum(tl.sum(ties, 1), 1) * grids.span_of(top, GRID)))[
        :, None
    ]

    done = 0
    while done < size:
        along = done + tl.arange(0, SPAN)[None, :]
        within = exists & (along < size)
        values = blocks.weights_of(tl.load(starts + along * stride, within, 0), KIND)
        bits = tl.load(slopes + along * stride, within, 0)
        moved = blocks.widen(bits, KIND) + tl.where(values * inverse < 0, -share, share)
        bits = tl.where(tl.abs(values) == magnitude, blocks.narrow(moved, KIND), bits)
        tl.store(slopes + along * stride, bits, within)
        done += SPAN


@triton.jit
def correct_gradients(
    table, owners, means, gradients, top, GRID: tl.constexpr, SPAN: tl.constexpr, KIND: tl.constexpr
):
    """Add the gradient through each group's scale to that of its largest weights."""
    tensor = tl.load(owners + tl.program_id(0))
    row, top = table + tensor * WIDTH, tl.cast(top, tl.float32)
    mean, gradient = tl.load(means + tensor), tl.load(gradients + tensor)
    if gradient != 0:
        rows, columns = _forms(row, mean | gradient, KIND)
        if rows:
            _correct(mean, gradient, row, top, GRID, "rows", SPAN, KIND)
        elif columns:
            _correct(mean, gradient, row, top, GRID, "columns", SPAN, KIND)
        else:
            _correct(mean, gradient, row, top, GRID, "any", SPAN, KIND)
