"""Fetch and read LIBSVM files, with errors that name the file and the cause."""

import bz2
import gzip
import hashlib
import io
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sklearn.datasets import load_svmlight_file

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import WriteError, staging
from lightning_sdr.data.files import MissingFileError, reading
from lightning_sdr.data.limits import MAX_FEATURES

_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open}


@dataclass(frozen=True)
class SparseExamples:
    features: csr_matrix
    labels: NDArray[Any]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: torch.Tensor) -> "SparseExamples":
        return SparseExamples(self.features[rows.numpy()], self.labels[rows.numpy()])


class _NumberedLines(io.RawIOBase):
    """Remembers the line being parsed, which scikit-learn's errors leave out."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = lines
        self.number, self.line = 0, ""

    def __iter__(self) -> Iterator[bytes]:
        for line in self._lines:
            self.number, self.line = self.number + 1, line
            yield line.encode()


@reading()
def read_libsvm(path: Path, max_features: int) -> SparseExamples:
    """Return a file's examples, with feature index i in column i. Callers must not change them."""
    if not path.is_file():
        raise MissingFileError(f"There is no LIBSVM file at {path}.")
    with path.open("rb") as stream:
        return _parse(path, max_features, hashlib.file_digest(stream, "sha256").digest())


# A comparison reads the same two files for every run, and parsing takes longer than training.
@lru_cache(maxsize=2)
def _parse(path: Path, max_features: int, _contents_digest: bytes) -> SparseExamples:
    opener = _OPENERS.get(path.suffix.lower(), open)
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as text:
        lines = _NumberedLines(text)
        try:
            # Guessing the base file by file could shift a test file against its training file.
            features, labels = load_svmlight_file(lines, dtype=np.float32, zero_based=True)
        except OverflowError:
            raise RefusalError(
                f"{path}, line {lines.number}, has a feature index above the limit of "
                f"{min(max_features, MAX_FEATURES):,}; renumber the features."
            ) from None
        except ValueError as error:
            raise RefusalError(
                f"{path}, line {lines.number}, is not 'label index:value ...' in UTF-8, with a "
                f"numeric label and rising indices: {lines.line.strip()[:60]!r} ({error!s:.80})."
            ) from None
        except (OSError, EOFError, zlib.error) as error:
            raise RefusalError(
                f"{path} is cut short or not a {path.suffix} file: {error}."
            ) from None
    if not len(labels):
        raise RefusalError(f"{path} holds no examples.")
    if (highest := features.shape[1] - 1) > max_features:
        raise RefusalError(
            f"{path} has feature index {highest:,}, above the limit of {max_features:,}; "
            "renumber the features or raise max_features."
        )
    bad_rows = np.union1d(
        np.flatnonzero(~np.isfinite(labels)),
        features.indptr.searchsorted(np.flatnonzero(~np.isfinite(features.data)), "right") - 1,
    )
    if len(bad_rows):
        raise RefusalError(f"{path}, example {bad_rows[0] + 1}, holds a NaN or an infinite number.")
    return SparseExamples(features, labels)


def download_bz2(url: str, target: Path) -> None:
    """Fetch `url`. `target` appears only once the whole archive has arrived."""
    try:
        with staging(target, replace=True) as partial:
            torch.hub.download_url_to_file(url, str(partial))
            # A dropped connection or a proxy's error page looks like success until it is unpacked.
            with bz2.open(partial) as archive:
                archive.seek(0, io.SEEK_END)
    except WriteError:
        raise
    except (OSError, EOFError, HTTPException) as error:
        raise MissingFileError(
            f"Could not download {url} ({error}); try again, or save that file as {target}."
        ) from None
