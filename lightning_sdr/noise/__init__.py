"""Weight noise, with no trainer.

The step is `step`, `engine`, `weight`, `cadence`, `context` and `epsilon`. Everything else serves
it: `rules` say what a draw is, `kernels` fuse it on CUDA, `model` finds the parameters, `writers`
deals with other code that changes them, `batch_norm` measures statistics, `shipping` and `exact`
swap the rounded weights in and out, and `state` and `sigmas` report. `weight_noise` is the class
for a plain loop.
"""

from lightning_sdr.noise.weight_noise import WeightNoise

__all__ = ["WeightNoise"]
