"""`lightning-sdr export`: a run as a file that needs nothing of this package."""

import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import torch
from torch.export import Dim, ExportedProgram

from lightning_sdr.cli.loading import read_request
from lightning_sdr.cli.parsers import EXPORT_FORMATS, export_parser
from lightning_sdr.cli.printing import hide_advertising, print_rows
from lightning_sdr.cli.run_folders import check_new_file
from lightning_sdr.cli.trained import Trained, load_trained, own_options
from lightning_sdr.models.classifier import ImageClassifier
from lightning_sdr.recipes import ConfigError
from lightning_sdr.recipes.checkpoints import replacing

_DESCRIPTION_VERSION = 1
# Protocol buffers, and so a single ONNX file, can hold no more.
_MAX_ONNX_BYTES = 2**31 - 2**24


def main(argv: Sequence[str]) -> None:
    options, args = own_options(export_parser(), argv)
    request = read_request(args)
    if request.words:
        raise ConfigError(f"export takes one run; did you mean --output {request.words[0]}?")
    output: Path | None = options.output and options.output.expanduser()
    kind = _format(output, options.format)
    if output:
        check_new_file(output)
        check_new_file(_description_path(output))
    hide_advertising()
    trained = load_trained(request)
    program = _traced(trained)
    output = output or trained.new_folder("export") / f"model.{kind}"
    with replacing(_description_path(output)) as description, replacing(output) as stream:
        description.write(json.dumps(_description(trained), indent=2).encode() + b"\n")
        if kind == "onnx":
            _save_onnx(program, stream)
        else:
            torch.export.save(program, stream)
    rows = {"checkpoint": request.ckpt_path, "model": output, "classes": _description_path(output)}
    rounded = f"{len(trained.rounded)} tensors, as in training" if trained.rounded else None
    print_rows({}, {**rows, "rounded": rounded})


def _format(output: Path | None, asked: str | None) -> str:
    kind = output.suffix.lower().removeprefix(".") if output else asked or EXPORT_FORMATS[0]
    if kind not in (allowed := [asked] if asked else EXPORT_FORMATS):
        raise ConfigError(f"--output must end in .{' or .'.join(allowed)}, got {output}.")
    if kind == "onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise ConfigError("ONNX needs two more packages: pip install onnx onnxscript.")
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


def _traced(trained: Trained) -> ExportedProgram:
    # The layout only speeds up training, and torch 2.5 cannot turn its pooling into ONNX.
    if isinstance(model := trained.classifier.model, ImageClassifier) and model.channels_last:
        model.channels_last = False
        model.to(memory_format=torch.contiguous_format)
    # Two images, as a size of 1 would be taken for a constant.
    example, any_batch = (trained.blank_images(2),), ({0: Dim("batch")},)
    with torch.no_grad():
        return torch.export.export(trained.classifier, example, dynamic_shapes=any_batch)


def _save_onnx(program: ExportedProgram, stream: BinaryIO) -> None:
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > _MAX_ONNX_BYTES:
        raise ConfigError("The model is above ONNX's limit of 2 GiB; export it as .pt2.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        converted = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=["probabilities"],
            # The optimiser would fold BatchNorm into the weights, and take them off their grid.
            optimize=False,
            verbose=False,
        )
    assert converted is not None
    stream.write(converted.model_proto.SerializeToString())
