"""`lightning-sdr plot`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import check_free, write_text

# How the title of every page of ours ends, near the top of the file.
_OUR_MARK = " · lightning-sdr</title>".encode()


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return _OUR_MARK in stream.read(4096)


def _page(source: Path) -> str:
    # Imported here, so that --help need not wait for matplotlib.
    from lightning_sdr.experiments.records import HISTORY, RESULTS
    from lightning_sdr.experiments.report.page import comparison_page, fit_page

    if source.name != "history.json":
        return comparison_page(RESULTS.read(source))
    folder, config = source.absolute().parent, source.with_name("config.yaml")
    name = folder.parent.name if folder.match("version_*") else folder.name
    text = config.read_text(encoding="utf-8-sig", errors="replace") if config.exists() else ""
    return fit_page(name, HISTORY.read(source), text)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lightning-sdr plot", description="Draw the report of a fit or of a comparison."
    )
    parser.add_argument("path", type=Path, help="a fit's or comparison's folder, or a results.json")
    parser.add_argument("--output", type=Path, help="the HTML file (default: beside the input)")
    arguments = parser.parse_args(argv)

    path: Path = arguments.path
    usual = ("history.json", "results.json")
    candidates = [path / name for name in reversed(usual)] if path.is_dir() else [path]
    source = next((candidate for candidate in candidates if candidate.is_file()), None)
    if source is None:
        problem = f"holds no {' or '.join(usual)}" if path.is_dir() else "does not exist"
        raise RefusalError(f"{path} {problem}; give the folder that fit or compare printed.")
    # Several results files in one folder each get a page of their own.
    stem = "report" if source.name in usual else source.stem
    output: Path = arguments.output or source.with_name(f"{stem}.html")
    if output.suffix != ".html":
        raise RefusalError(f"--output must name an .html file, got {output}.")
    try:
        check_free(output, replace=_is_our_page)
        page = _page(source)
    except PermissionError as error:
        raise RefusalError(f"Cannot read {error.filename}: {error.strerror}.") from None
    write_text(output, page, replace=_is_our_page)
    print(f"Report: {output}")
