"""Fair comparisons of training methods, with verdicts."""

from lightning_sdr.experiments.comparison import compare

__all__ = ["compare"]
