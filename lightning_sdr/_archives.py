"""Checks the zip archive that `torch.save` writes, since `torch.load` skips its checksums."""

import zipfile
import zlib
from pathlib import Path

from lightning_sdr._errors import RefusalError


def check_intact(path: str | Path) -> None:
    """Refuse an archive with a wrong CRC-32. Any other kind of file is left to its reader."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to write no checksums, and then stores 0.
            for entry in filter(lambda entry: entry.CRC, archive.infolist()):
                with archive.open(entry) as stream:
                    while stream.read(2**22):
                        pass
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
        raise RefusalError(f"{path} is damaged ({error}); use another copy.") from None
