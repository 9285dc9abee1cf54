"""What the training commands print, and what of Lightning's they do not."""

import logging
import warnings
from collections.abc import Mapping, Sequence

from lightning_sdr.recipes import resolve
from lightning_sdr.recipes.files import dump_config


def printed_config(argv: Sequence[str]) -> bool:
    """Print the complete config, if `argv` asks for that instead of a run."""
    args = [arg for arg in argv if arg != "--print_config"]
    if len(args) < len(argv):
        print(dump_config(resolve(args, allow_missing=True)), end="")
    return len(args) < len(argv)


def print_rows(metrics: Mapping[str, float], texts: Mapping[str, object]) -> None:
    rows = {key: f"{value:.4g}" for key, value in metrics.items()}
    rows |= {key: str(text) for key, text in texts.items() if text}
    width = max(map(len, rows))
    print("\n" + "\n".join(f"{key:<{width}}  {value}" for key, value in rows.items()))


def hide_advertising() -> None:
    """Hide two of Lightning's messages on which a user can do nothing."""
    warnings.filterwarnings("ignore", ".*LeafSpec.*", FutureWarning)
    # Whichever of the two packages was imported last logs for both.
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(f"{package}.utilities.rank_zero").addFilter(_is_no_tip)


def _is_no_tip(record: logging.LogRecord) -> bool:
    return "Tip: For seamless cloud" not in str(record.msg)
