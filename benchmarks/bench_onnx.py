"""The size and speed of `to_onnx`'s files, beside a stock export and ONNX Runtime's own tools.

The models are pre-trained, and rounded without training, so this says nothing about accuracy.
Sessions have the default options, but for one thread.
"""

import logging
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from benchmarks.harness import Row, interleave, ratio
from lightning_sdr import Rounding, to_onnx
from lightning_sdr.formats.onnx import convert

STOCK, STATIC = "a stock float export", "static int8"
DYNAMIC, N_BITS = "`quantize_dynamic`", "`MatMulNBitsQuantizer`"
ANY = torch.export.Dim.DYNAMIC
TEXT_SHAPES, IMAGE_SHAPES = [{0: ANY, 1: ANY}] * 2, [{0: ANY}]
Inputs = Sequence[Tensor]


class TextClassifier(nn.Module):
    def __init__(self, classes: int = 6, **options: object) -> None:
        super().__init__()
        name = "sentence-transformers/all-MiniLM-L6-v2"
        self.network = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=classes, **options
        )

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.network(ids, mask).logits


class Files(dict[str, Path]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __missing__(self, name: str) -> Path:
        return self.setdefault(name, self.folder / f"{len(self)}.onnx")


class Session:
    """A file in the runtime. Calling it returns its first output."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.runtime = onnxruntime.InferenceSession(path, options)
        self.names = [entry.name for entry in self.runtime.get_inputs()]

    def feed(self, inputs: Inputs) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in zip(self.names, inputs, strict=True)}

    def __call__(self, inputs: Inputs) -> np.ndarray:
        return self.runtime.run(None, self.feed(inputs))[0]


def text(batch: int, length: int) -> tuple[Tensor, Tensor]:
    ids = torch.randint(1000, 30000, (batch, length))
    return ids, torch.ones_like(ids)


def images(batch: int, side: int = 224) -> tuple[Tensor]:
    return (torch.randn(batch, 3, side, side),)


def stock_export(model: nn.Module, args: tuple[Tensor, ...], shapes: object, path: Path) -> Path:
    """Also return a copy without stack traces and inner shapes, for the runtime's quantizers.

    The traces would count against their sizes, and `quantize_dynamic` trips over the shapes.
    """
    exported = torch.onnx.export(model, args, dynamic_shapes=shapes, verbose=False).model_proto
    onnx.save(exported, path)
    for node in exported.graph.node:
        del node.metadata_props[:]
    del exported.graph.value_info[:]
    onnx.save(exported, bare := path.with_name("bare.onnx"))
    return bare


def text_rivals(model: nn.Module, files: Mapping[str, Path]) -> None:
    bare = stock_export(model, text(2, 16), TEXT_SHAPES, files[STOCK])
    quantization.quantize_dynamic(bare, files[DYNAMIC])
    rival = MatMulNBitsQuantizer(
        onnx.load(bare),
        block_size=32,
        is_symmetric=True,
        accuracy_level=4,
        op_types_to_quantize=("MatMul", "Gather"),
    )
    rival.process()
    onnx.save(rival.model.model, files[N_BITS])


def minilm(files: Files) -> None:
    model, args = TextClassifier().eval(), text(2, 16)
    text_rivals(model, files)
    for bits, group_size, int8 in [
        (4, None, False),
        (2, None, False),
        (4, None, True),
        (2, None, True),
        (8, None, True),
        (4, 32, True),
    ]:
        name = (
            f"{bits} bits" + " in groups of 32" * bool(group_size) + ", `int8_activations`" * int8
        )
        rule = Rounding(bits, group_size=group_size, grid="signed")
        to_onnx(model, rule, files[name], args, int8_activations=int8, dynamic_shapes=TEXT_SHAPES)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[dict[str, np.ndarray]]) -> None:
        self.feeds = feeds

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def image_rivals(
    model: nn.Module, files: Mapping[str, Path], args: tuple[Tensor], calibration: Iterable[Inputs]
) -> None:
    bare = stock_export(model, args, IMAGE_SHAPES, files[STOCK])
    quantization.quantize_static(
        bare,
        files[STATIC],
        Calibration(map(Session(bare).feed, calibration)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def resnet(files: Files) -> None:
    model, args = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), images(2)
    image_rivals(model, files, args, [images(2)])
    content, _ = convert(model, [], [], args, False, {"dynamic_shapes": IMAGE_SHAPES})
    files["our float export"].write_bytes(content)
    for bits in (4, 2):
        rule = Rounding(bits, grid="signed")
        to_onnx(model, rule, files[f"{bits} bits"], args, dynamic_shapes=IMAGE_SHAPES)


def timed(files: Mapping[str, Path], inputs: Inputs, rounds: int = 15) -> dict[str, list[float]]:
    """Return each file's seconds a call in each round."""
    sessions = {name: Session(path) for name, path in files.items()}
    works = {
        name: partial(one.runtime.run, None, one.feed(inputs)) for name, one in sessions.items()
    }
    return interleave(works, torch.device("cpu"), rounds)


def rows(
    model: str, files: Files, batches: Mapping[str, Inputs], rivals: list[str]
) -> Iterator[Row]:
    for name, path in files.items():
        yield Row(f"{model}, {name}: size", f"{path.stat().st_size / 1e6:.2f} MB")
    for batch, inputs in batches.items():
        times = timed(files, inputs)
        for name, own in times.items():
            against = [
                f"{ratio(own, times[rival])} of {rival}" for rival in rivals if rival != name
            ]
            figure = "; ".join([f"{1000 * statistics.median(own):.2f} ms", *against])
            yield Row(f"{model}, {name}: {batch}", figure)


def run(device: torch.device) -> Iterator[Row]:
    """The runtime runs on the CPU, whatever the `device`."""
    logging.disable(logging.INFO)  # The runtime's quantizers log every node.
    with tempfile.TemporaryDirectory() as folder:
        minilm(files := Files(Path(folder)))
        batches = {"1 × 16 tokens": text(1, 16), "8 × 64 tokens": text(8, 64)}
        yield from rows("MiniLM", files, batches, [STOCK, DYNAMIC, N_BITS])
    with tempfile.TemporaryDirectory() as folder:
        resnet(files := Files(Path(folder)))
        yield from rows("ResNet-18", files, {"1 image": images(1), "8 images": images(8)}, [STOCK])
