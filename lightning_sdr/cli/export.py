"""`lightning-sdr export`: a run as a file that needs nothing of this package."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.export import Dim, ExportedProgram

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import check_free, write_text, writing
from lightning_sdr.cli.loading import read_request
from lightning_sdr.cli.parsers import EXPORT_FORMATS, export_parser
from lightning_sdr.cli.printing import hide_advertising, print_rows
from lightning_sdr.cli.trained import Trained, load_trained, own_options
from lightning_sdr.formats.integers import integer_weights
from lightning_sdr.models.classifier import ImageClassifier

_DESCRIPTION_VERSION = 1


def main(argv: Sequence[str]) -> None:
    options, args = own_options(export_parser(), argv)
    request = read_request(args)
    if request.words:
        raise RefusalError(f"export takes one run; did you mean --output {request.words[0]}?")
    output: Path | None = options.output and options.output.expanduser()
    kind = _format(output, options.format)
    if output:
        check_free(output)
        check_free(_description_path(output))
    hide_advertising()
    trained = load_trained(request)
    _check_gives_numbers(trained, request.ckpt_path)
    content = _as_onnx(trained) if kind == "onnx" else _as_pt2(trained)
    output = output or trained.new_folder("export") / f"model.{kind}"
    with writing(output) as stream:
        stream.write(content)
        stream.flush()  # So that a full disk shows before the description is there.
        write_text(_description_path(output), json.dumps(_description(trained), indent=2) + "\n")
    rows = {"checkpoint": request.ckpt_path, "model": output, "classes": _description_path(output)}
    rounded = f"{len(trained.rounded)} tensors, as in training" if trained.rounded else None
    print_rows({}, {**rows, "rounded": rounded})


def _format(output: Path | None, asked: str | None) -> str:
    kind = output.suffix.lower().removeprefix(".") if output else asked or EXPORT_FORMATS[0]
    if kind not in (allowed := [asked] if asked else EXPORT_FORMATS):
        raise RefusalError(f"--output must end in .{' or .'.join(allowed)}, got {output}.")
    if kind == "onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise RefusalError("ONNX needs two more packages: pip install onnx onnxscript.")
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
def _check_gives_numbers(trained: Trained, checkpoint: object) -> None:
    images = trained.blank_images(3)
    images[1] = 255
    images[2].random_(generator=torch.Generator().manual_seed(0))
    if not trained.classifier(images).isfinite().all():
        raise RefusalError(
            f"The model in {checkpoint} gives NaN, as after a fit that diverged; export an "
            "earlier checkpoint, or train again."
        )


def _traced(trained: Trained) -> ExportedProgram:
    # The layout only speeds up training, and torch 2.5 cannot turn its pooling into ONNX.
    if isinstance(model := trained.classifier.model, ImageClassifier) and model.channels_last:
        model.channels_last = False
        model.to(memory_format=torch.contiguous_format)
    # Two images, as a size of 1 would be taken for a constant.
    example, any_batch = (trained.blank_images(2),), ({0: Dim("batch")},)
    with torch.no_grad():
        return torch.export.export(trained.classifier, example, dynamic_shapes=any_batch)


def _as_pt2(trained: Trained) -> bytes:
    # Through memory: torch's own writer aborts the process when a disk is full.
    torch.export.save(_traced(trained), stream := io.BytesIO())
    return stream.getvalue()


def _as_onnx(trained: Trained) -> bytes:
    from lightning_sdr.formats.onnx import to_onnx

    rounded = {
        f"model.{name}": weight
        for rule, globs in trained.rules
        for weight in integer_weights(trained.classifier.model, rule, include=globs)
        for name in weight.names
    }
    return to_onnx(_traced(trained), rounded, takes="images", gives="probabilities")
