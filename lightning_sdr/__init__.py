"""The stochastic delta rule and evolutional dropout for PyTorch Lightning."""
