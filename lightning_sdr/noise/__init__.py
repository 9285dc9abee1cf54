"""Weight noise in plain PyTorch."""

from lightning_sdr.noise.weight_noise import WeightNoise

__all__ = ["WeightNoise"]
