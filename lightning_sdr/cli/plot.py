"""`lightning-sdr plot`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lightning_sdr.experiments.files import write_text
from lightning_sdr.experiments.recording import HISTORY_FILE, read_history
from lightning_sdr.experiments.report import comparison_report, fit_report
from lightning_sdr.experiments.results import read_results


def _fit_page(history: Path) -> str:
    folder, config = history.absolute().parent, history.with_name("config.yaml")
    name = folder.parent.name if folder.match("version_*") else folder.name
    text = config.read_text(encoding="utf-8-sig") if config.exists() else ""
    return fit_report(name, read_history(history), text)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lightning-sdr plot", description="Draw the report of a fit or of a comparison."
    )
    parser.add_argument("path", type=Path, help="a fit's or comparison's folder, or a results.json")
    parser.add_argument("--output", type=Path, help="the HTML file (default: beside the input)")
    arguments = parser.parse_args(argv)

    path: Path = arguments.path
    candidates = [path / "results.json", path / HISTORY_FILE] if path.is_dir() else [path]
    source = next((candidate for candidate in candidates if candidate.is_file()), None)
    if source is None:
        problem = f"holds no {HISTORY_FILE} or results.json" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}; give the folder that fit or compare printed.")
    # Several results files in one folder each get a page of their own.
    stem = "report" if source.name in ("results.json", HISTORY_FILE) else source.stem
    output: Path = arguments.output or source.with_name(f"{stem}.html")
    if output.suffix != ".html":
        raise ValueError(f"--output must name an .html file, got {output}.")
    is_fit = source.name == HISTORY_FILE
    write_text(output, _fit_page(source) if is_fit else comparison_report(read_results(source)))
    print(f"Report: {output}")
