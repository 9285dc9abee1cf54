"""`lightning-sdr export`: a run as a file that needs nothing of this package."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor
from torch.export import Dim

from lightning_sdr._errors import RefusalError
from lightning_sdr._names import some_names
from lightning_sdr._output import check_free, write_text, writing
from lightning_sdr.cli.loading import read_request
from lightning_sdr.cli.parsers import EXPORT_FORMATS, export_parser
from lightning_sdr.cli.printing import hide_advertising, print_rows
from lightning_sdr.cli.trained import Trained, load_trained, own_options
from lightning_sdr.formats import onnx
from lightning_sdr.formats.integers import integer_weights
from lightning_sdr.models.classifier import ImageClassifier

_DESCRIPTION_VERSION = 1
_ANY_BATCH = ({0: Dim("batch")},)


def main(argv: Sequence[str]) -> None:
    options, args = own_options(export_parser(), argv)
    request = read_request(args)
    if request.words:
        raise RefusalError(f"export takes one run; did you mean --output {request.words[0]}?")
    output: Path | None = options.output and options.output.expanduser()
    kind = _format(output, options.format)
    int8 = options.int8_activations == "true"
    if kind == "onnx":
        onnx.check_installed(int8)
    elif int8:
        raise RefusalError("--int8_activations needs ONNX; add --output model.onnx.")
    if output:
        check_free(output)
    hide_advertising()
    trained = load_trained(request)
    description = json.dumps(_description(trained), indent=2) + "\n"

    def is_the_same(old: Path) -> bool:
        """An export that was killed may have left its description without the model."""
        return old.is_file() and old.read_bytes() == description.encode()

    if output:
        check_free(_description_path(output), replace=is_the_same)
    images = _example(trained, request.ckpt_path)
    # The layout only speeds up training, and torch 2.5 cannot turn its pooling into ONNX.
    if isinstance(model := trained.classifier.model, ImageClassifier) and model.channels_last:
        model.channels_last = False
        model.to(memory_format=torch.contiguous_format)
    content, notes = _as_onnx(trained, images, int8) if kind == "onnx" else _as_pt2(trained, images)
    output = output or trained.new_folder("export") / f"model.{kind}"
    with writing(output) as stream:
        stream.write(content)
        stream.flush()  # So that a full disk shows before the description is there.
        write_text(_description_path(output), description, replace=is_the_same)
    rows = {"checkpoint": request.ckpt_path, "model": output, "classes": _description_path(output)}
    rounded = f"{len(trained.rounded)} tensors, as in training" if trained.rounded else None
    print_rows({}, {**rows, "rounded": rounded, **notes})


def _format(output: Path | None, asked: str | None) -> str:
    kind = output.suffix.lower().removeprefix(".") if output else asked or EXPORT_FORMATS[0]
    if kind not in (allowed := [asked] if asked else EXPORT_FORMATS):
        raise RefusalError(f"--output must end in .{' or .'.join(allowed)}, got {output}.")
    return kind


def _description_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.json")


def _description(trained: Trained) -> dict[str, object]:
    card = trained.card
    return {
        "format_version": _DESCRIPTION_VERSION,
        "classes": card.classes,
        "input": "images: uint8, (batch, in_channels, image_size, image_size), RGB or grey",
        "output": "probabilities: float32, (batch, classes)",
        "in_channels": card.in_channels,
        **asdict(card.framing),
        "bit_depth": card.bit_depth,
    }


@torch.no_grad()
def _example(trained: Trained, checkpoint: object) -> Tensor:
    """Return a black, a white and a random image, on which the model gives numbers."""
    images = trained.blank_images(3)
    images[1] = 255
    images[2].random_(generator=torch.Generator().manual_seed(0))
    if not trained.classifier(images).isfinite().all():
        raise RefusalError(
            f"The model in {checkpoint} gives NaN, as after a fit that diverged; export an "
            "earlier checkpoint, or train again."
        )
    return images


@torch.no_grad()
def _as_pt2(trained: Trained, images: Tensor) -> tuple[bytes, dict[str, str]]:
    program = torch.export.export(trained.classifier, (images,), dynamic_shapes=_ANY_BATCH)
    # Through memory: torch's own writer aborts the process when a disk is full.
    torch.export.save(program, stream := io.BytesIO())
    return stream.getvalue(), {}


def _as_onnx(trained: Trained, images: Tensor, int8: bool) -> tuple[bytes, dict[str, str]]:
    weights = [
        weight
        for rule, globs in trained.rules
        for weight in integer_weights(trained.classifier.model, rule, include=globs, strict=False)
    ]
    if int8 and not weights:
        raise RefusalError(
            "--int8_activations needs weights that are stored as integers, and this run has none; "
            "train with --config rounding."
        )
    options = {
        "input_names": ["images"],
        "output_names": ["probabilities"],
        "dynamic_shapes": _ANY_BATCH,
    }
    content, report = onnx.convert(
        trained.classifier, trained.rounded, weights, (images,), int8, options
    )
    return content, {
        "as floats": some_names(report.floats),
        "int8": report.on_int8() if int8 else "",
    }
