"""The stochastic delta rule and evolutional dropout for PyTorch Lightning."""

import lazy_loader

# The names are listed in __init__.pyi, and each is imported when it is first used.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# A star import leaves out the subpackages, which need torchvision and matplotlib.
__all__ = [name for name in _names if name not in ("data", "experiments", "models")]
