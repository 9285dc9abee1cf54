"""Fair comparisons of training methods, with verdicts and advice."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_sdr.experiments.comparison import Comparison as Comparison
    from lightning_sdr.experiments.comparison import compare as compare
else:
    from lightning_sdr._lazy import lazy_exports

    __all__, __getattr__, __dir__ = lazy_exports(__name__)
