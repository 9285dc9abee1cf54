"""Keeping a bug of ours from passing for a refusal, which is a `ValueError` too."""

import dis
from collections.abc import Iterator
from contextlib import contextmanager


def _is_our_accident(error: ValueError) -> bool:
    """Say whether a built-in that we called raised `error`, and no `raise` statement."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if not trace or not trace.tb_frame.f_globals.get("__name__", "").startswith("lightning_sdr."):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] != "RAISE_VARARGS"


@contextmanager
def owning_our_faults() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if _is_our_accident(error):
            raise RuntimeError("This is a fault in lightning-sdr; please report it.") from error
        raise
