"""`lightning-sdr predict`: image files in, a CSV of their classes out."""

import csv
import math
import sys
from codecs import getwriter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import check_free, writing
from lightning_sdr.cli import evaluate
from lightning_sdr.cli.loading import read_request
from lightning_sdr.cli.parsers import predict_parser
from lightning_sdr.cli.printing import print_rows
from lightning_sdr.cli.trained import Trained, load_trained, own_options
from lightning_sdr.data.files import EXTENSIONS, images_below

_PIXELS_IN_A_BATCH = 2**19
_MOST_IN_A_BATCH = 128
# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def main(argv: Sequence[str]) -> None:
    options, args = own_options(predict_parser(), argv)
    request = read_request(args)
    if not request.words:
        if options.output:
            raise RefusalError("--output needs images to label: predict RUN IMAGES --output FILE.")
        evaluate.main("predict", args)
        return
    output: Path | None = options.output and options.output.expanduser()
    if output:
        check_free(output)
    count = sum(1 for _ in _image_paths(request.words))
    trained = load_trained(request)
    output = output or trained.new_folder("predict") / "predictions.csv"
    unlabelled = _write_rows(trained, _image_paths(request.words), count, output)
    print_rows({}, {"checkpoint": request.ckpt_path, "images": count, "predictions": output})
    if unlabelled:
        raise RefusalError(
            f"{unlabelled} of {count} images have no class in {output}, as they cannot be read "
            "or the model gives NaN for them."
        )


def _image_paths(places: Sequence[str]) -> Iterator[str]:
    for place in (Path(place).expanduser() for place in places):
        if place.is_dir():
            images = images_below(place)
            if (first := next(images, None)) is None:
                raise RefusalError(f"{place} holds no images ({', '.join(EXTENSIONS)}).")
            yield first
            yield from images
        elif place.is_file():
            yield str(place)
        else:
            raise RefusalError(f"{place} is neither an image file nor a folder.")


def _write_rows(trained: Trained, paths: Iterator[str], count: int, output: Path) -> int:
    """Return how many images got no class."""
    quiet = trained.config["trainer"]["enable_progress_bar"] is False
    rows = _labelled(trained, paths)
    unlabelled = 0
    with writing(output) as stream:
        table = csv.writer(getwriter("utf-8")(stream, "backslashreplace"))
        table.writerow(["path", "class", "probability"])
        for path, name, probability in track(
            rows, "Predicting", count, console=Console(stderr=True), disable=quiet
        ):
            unlabelled += not probability
            # Still the file's path, unlike one behind an apostrophe.
            table.writerow([_as_text(path, "./"), _as_text(name, "'"), probability])
    return unlabelled


def _as_text(cell: str, prefix: str) -> str:
    return prefix + cell if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def _accelerator() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def _labelled(trained: Trained, paths: Iterator[str]) -> Iterator[tuple[str, str, str]]:
    on_cpu = trained.config["trainer"]["accelerator"] == "cpu"
    device = None if on_cpu else _accelerator()
    classifier, card = trained.classifier.to(device), trained.card
    batch_size = min(_MOST_IN_A_BATCH, max(1, _PIXELS_IN_A_BATCH // card.image_size**2))
    while batch := list(islice(paths, batch_size)):
        images, unread = trained.blank_images(len(batch)), set()
        for image, path in zip(images, batch, strict=True):
            try:
                image.copy_(card.read(path))
            except RefusalError as error:
                print("warning:", error, file=sys.stderr)
                unread.add(path)
        with torch.inference_mode():
            chances, labels = classifier(images.to(device)).max(dim=1)
        for path, label, chance in zip(batch, labels.tolist(), chances.tolist(), strict=True):
            if path in unread or math.isnan(chance):
                yield path, "", ""
            else:
                yield path, card.classes[label], f"{chance:.6f}"
