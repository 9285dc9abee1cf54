import triton
import triton.language as tl


@triton.jit
def double(x, result, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(result + at, 2 * tl.load(x + at))
