"""Weight noise, with no trainer.

The step is `step`, `engine`, `weight`, `cadence`, `context` and `epsilon`. Everything else serves
it: `rules` say what a draw is, `kernels` fuse it on CUDA, `model` finds the parameters, `writers`
deals with other code that changes them, `batch_norm` measures statistics, `shipping` puts the
rounded weights in place, and `state` and `sigmas` report. `weight_noise` is the plain loop's class.
"""

from lightning_sdr.noise.weight_noise import WeightNoise

__all__ = ["WeightNoise"]
