"""What a user should know about how their files were read."""

import logging

from lightning.pytorch.utilities import rank_zero_only

LOGGER = logging.getLogger("lightning_sdr.data")


@rank_zero_only
def notify(message: str) -> None:
    LOGGER.warning(message)


def few(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more
