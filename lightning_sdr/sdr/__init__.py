"""Weight noise in plain PyTorch."""

from lightning_sdr.sdr.weight_noise import WeightNoise

__all__ = ["WeightNoise"]
