"""Fair comparisons of training methods, with verdicts."""

from lightning_sdr.experiments.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
