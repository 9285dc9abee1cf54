"""Dense dropout as Triton kernels. Importing this package imports Triton.

| Launch | Work |
| --- | --- |
| `sum_squares` | Partial sums of each unit's squares. Not needed for fixed probabilities. |
| `build_table` | Probabilities and scales, in one program. |
| `torch.randint` | One seed, which stays on the device. |
| `tally_draws` | The multinomial sampler's draws. The Bernoulli sampler needs no launch. |
| `apply_counts` | The output, and the counts that backward keeps. |
| `apply_counts` | The gradient. |

No sum of floats is atomic, so the same seed gives the same result every time. Loops are `while`
loops, as the interpreter of Triton 3.6 cannot take `range` of an argument under NumPy 2.4.
"""

from lightning_sdr.dropout.kernels.masks import apply_stored, draw_and_apply
from lightning_sdr.dropout.kernels.moments import partial_squares
from lightning_sdr.dropout.kernels.tables import make_table
from lightning_sdr.dropout.kernels.tiles import tile

__all__ = ["apply_stored", "draw_and_apply", "make_table", "partial_squares", "tile"]
