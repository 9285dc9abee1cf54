"""An ONNX graph whose rounded weights are integers behind `DequantizeLinear`."""

import logging
import warnings
from collections.abc import Mapping

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.export import ExportedProgram

from lightning_sdr._errors import RefusalError
from lightning_sdr._versions import require
from lightning_sdr.formats.integers import IntegerWeight

# Protocol buffers, and so a single ONNX file, can hold no more.
_MAX_BYTES = 2**31 - 2**24
# For each width of integer, the first opset whose DequantizeLinear takes it in blocks.
_OPSETS = {2: 25, 4: 21, 8: 21}
_FLOATS = {
    torch.float32: TensorProto.FLOAT,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float16: TensorProto.FLOAT16,
}


def to_onnx(
    program: ExportedProgram, rounded: Mapping[str, IntegerWeight], *, takes: str, gives: str
) -> bytes:
    """Convert a float32 program. `rounded` is keyed by the names in its `state_dict`."""
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > _MAX_BYTES:
        raise RefusalError("The model is above ONNX's limit of 2 GiB; export it as .pt2.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # The optimiser would fold BatchNorm into the weights, and take them off their grid.
        converted = torch.onnx.export(
            program, input_names=[takes], output_names=[gives], optimize=False, verbose=False
        )
    assert converted is not None
    model = onnx.inliner.inline_local_functions(converted.model_proto)
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of the exporting machine.
    if rounded:
        model = _with_opset(model, max(_OPSETS[_width(weight)] for weight in rounded.values()))
        _store_integers(model.graph, rounded)
    return bytes(model.SerializeToString())


def _width(weight: IntegerWeight) -> int:
    return min(width for width in _OPSETS if width >= weight.bits)


def _with_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if opset == _OPSETS[2]:
        require("onnx", "1.20", "Storing 2-bit weights", RefusalError)
    if all(used.version < opset for used in model.opset_import if not used.domain):
        model = onnx.version_converter.convert_version(model, opset)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)
    return model


def _store_integers(graph: onnx.GraphProto, rounded: Mapping[str, IntegerWeight]) -> None:
    """Replace each rounded initializer by nodes that compute it under the same name."""
    tensors, nodes = [], []
    for tensor in graph.initializer:
        if (weight := rounded.get(tensor.name)) is None:
            tensors.append(tensor)
        else:
            values = torch.tensor(numpy_helper.to_array(tensor))
            own_tensors, own_nodes = _dequantizer(tensor.name, weight, values)
            tensors += own_tensors
            nodes += own_nodes
    nodes += graph.node
    for field, entries in (("initializer", tensors), ("node", nodes)):
        graph.ClearField(field)
        getattr(graph, field).extend(entries)


def _dequantizer(
    name: str, weight: IntegerWeight, values: Tensor
) -> tuple[list[TensorProto], list[onnx.NodeProto]]:
    integers, scales = weight.integers.cpu(), weight.scales.float().cpu()
    product = integers * scales.repeat_interleave(weight.group_size, weight.input_axis)
    # A run in 16 bits validated the products rounded to its own dtype.
    dtype = next((d for d in _FLOATS if torch.equal(product.to(d).float(), values)), None)
    if dtype is None:
        raise RefusalError(f"{name!r} does not lie on the grid of its run; export it as .pt2.")
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: int) -> str:
        output = f"{name}.{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    # ONNX Runtime fuses blocks that run down a matrix with its product, and then rounds the inputs.
    if flipped := weight.input_axis == 0 and integers.dim() == 2:
        integers, scales = integers.T, scales.T
    tensors = [
        _packed(f"{name}.integers", integers, _width(weight)),
        _floats(f"{name}.scales", scales),
    ]
    wide = tensors[1].name
    if tensors[1].data_type != TensorProto.FLOAT:
        wide = add("Cast", wide, to=TensorProto.FLOAT)
    blocks = {"axis": 1 if flipped else weight.input_axis, "block_size": weight.group_size}
    result = add("DequantizeLinear", tensors[0].name, wide, **blocks)
    if flipped:
        result = add("Transpose", result)
    if dtype != torch.float32:
        add("Cast", add("Cast", result, to=_FLOATS[dtype]), to=TensorProto.FLOAT)
    nodes[-1].output[0] = name
    return tensors, nodes


def _floats(name: str, values: Tensor) -> TensorProto:
    """Store `values` in the narrowest type that holds them exactly."""
    dtype = next(d for d in reversed(_FLOATS) if torch.equal(values.to(d).float(), values))
    data = values.to(dtype).contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return TensorProto(name=name, data_type=_FLOATS[dtype], dims=values.shape, raw_data=data)


def _packed(name: str, integers: Tensor, width: int) -> TensorProto:
    """ONNX fills each byte from its lowest bits, in two's complement."""
    flat = integers.flatten().numpy().view(np.uint8)
    bits = np.unpackbits(flat[:, None], axis=1, count=width, bitorder="little")
    data = np.packbits(bits, bitorder="little").tobytes()
    kind = getattr(TensorProto, f"INT{width}")
    return TensorProto(name=name, data_type=kind, dims=integers.shape, raw_data=data)
