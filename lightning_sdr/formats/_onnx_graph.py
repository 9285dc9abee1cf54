"""Puts packed integers into an exported graph, in the forms that ONNX Runtime runs fastest.

The runtime computes `Cast`, `Mul` and `Reshape` of constants once, when it loads a file, and then
optimises the graph like a float one. It would run `DequantizeLinear` on every call.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnxscript.optimizer
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import ir
from torch import Tensor

from lightning_sdr._errors import RefusalError
from lightning_sdr._versions import require
from lightning_sdr.formats.integers import IntegerWeight

# For each width of integer, the first opset whose Cast takes it.
_OPSETS = {2: 25, 4: 21, 8: 13}
_FLOATS = {
    torch.float32: TensorProto.FLOAT,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float16: TensorProto.FLOAT16,
}
# MatMulNBits takes blocks of a power of two between these.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 256
_RUNTIME_DOMAIN = "com.microsoft"


def serialized(
    traced: onnx.ModelProto,
    records: Mapping[str, IntegerWeight],
    int8: bool,
    export: Mapping[str, Any],
) -> tuple[bytes, list[str], list[str]]:
    """Return the file, the weights that their records do not give, and those multiplied in int8."""
    # Not the exporter's own graph, in which torch 2.5 has two values for one tied weight.
    exported = ir.serde.deserialize_model(traced)
    held, misfits = [], []
    for name in [name for name in exported.graph.initializers if name in records]:
        value, weight = exported.graph.initializers[name], records[name]
        if (dtype := _dtype_of_products(weight)) is None:
            misfits.append(weight.names[0])
            continue
        # As an input, a weight is safe from the optimiser, which would fold BatchNorm into it.
        held.append((value, weight, dtype))
        value.const_value = None
        exported.graph.inputs.append(exported.graph.initializers.pop(name))
    if export.get("optimize", True):
        onnxscript.optimizer.optimize(exported)
    for node in ir.traversal.RecursiveGraphIterator(exported.graph):
        node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
    exported.graph.metadata_props.clear()
    model = ir.serde.serialize_model(exported)
    if held:
        model = _with_opset(model, min(_width(weight) for _, weight, _ in held), export)
    graph = _Graph(model.graph)
    for value, weight, dtype in held:
        graph.add_weight(value.name, weight, dtype)
    for node in model.graph.node:
        if not (int8 and graph.add_in_integers(node)):
            graph.nodes.append(node)
    inputs = model.graph.input[: len(model.graph.input) - len(held)]
    # The runtime infers the inner shapes itself. Given the exporter's, it fuses more sums with
    # layer norms, and that kernel is slower on a CPU than the two apart.
    for field, entries in (("input", inputs), ("node", graph.nodes), ("value_info", [])):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(entries)
    if any(node.domain == _RUNTIME_DOMAIN for node in graph.nodes):
        model.opset_import.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))
    onnxscript.optimizer.remove_unused_nodes(model)
    return bytes(model.SerializeToString()), misfits, list(graph.int8_layers)


def _dtype_of_products(weight: IntegerWeight) -> torch.dtype | None:
    """A run in 16 bits validated each integer times its scale as rounded to its own dtype."""
    scales = weight.scales.float().repeat_interleave(weight.group_size, weight.input_axis)
    products = weight.integers * scales
    return next((d for d in _FLOATS if torch.equal(products.to(d).float(), weight.parameter)), None)


def _width(weight: IntegerWeight) -> int:
    return min(width for width in _OPSETS if width >= weight.bits)


def _with_opset(model: onnx.ModelProto, width: int, export: Mapping[str, Any]) -> onnx.ModelProto:
    opset = _OPSETS[width]
    if (export.get("opset_version") or opset) < opset:
        raise RefusalError(
            f"opset_version must be at least {opset} for {width}-bit integers, got "
            f"{export['opset_version']}."
        )
    if width == 2:
        require("onnx", "1.20", "Storing 2-bit weights", RefusalError)
    if all(used.version < opset for used in model.opset_import if not used.domain):
        model = onnx.version_converter.convert_version(model, opset)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)
    return model


class _Graph:
    """Collects a graph's new nodes. Those that nothing reads are removed afterwards.

    Attributes:
        matrices: For each value that is a rounded matrix, its record, and its axis along which
            the groups run.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.tensors = graph.initializer
        self.nodes: list[onnx.NodeProto] = []
        self.matrices: dict[str, tuple[IntegerWeight, int]] = {}
        self.int8_layers: dict[str, None] = {}
        self._stored: dict[int, tuple[str, str]] = {}

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"rounded.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, values: object, dtype: type = np.int64) -> str:
        name = f"rounded.constant.{len(self.tensors)}"
        self.tensors.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def reshaped(self, value: str, *shape: int) -> str:
        return self.add("Reshape", value, self.constant(shape))

    def _store(self, name: str, weight: IntegerWeight) -> tuple[str, str]:
        """Return the integers as int8 and the scales as float32. Tied weights are stored once."""
        if id(weight) not in self._stored:
            integers = _packed(f"{name}.integers", weight.integers.cpu(), _width(weight))
            scales = _floats(f"{name}.scales", weight.scales.float().cpu())
            self.tensors.extend([integers, scales])
            self._stored[id(weight)] = (
                self.add("Cast", integers.name, to=TensorProto.INT8),
                self.add("Cast", scales.name, to=TensorProto.FLOAT),
            )
        return self._stored[id(weight)]

    def add_weight(self, name: str, weight: IntegerWeight, dtype: torch.dtype) -> None:
        """Compute the weight's floats under its own name."""
        (integers, scales), shape = self._store(name, weight), weight.integers.shape
        values = self.add("Cast", integers, to=TensorProto.FLOAT)
        if weight.scales.shape[weight.input_axis] == 1:
            values = self.add("Mul", values, scales)
        else:
            inner = math.prod(shape[weight.input_axis + 1 :])
            groups = self.reshaped(values, -1, weight.group_size, inner)
            values = self.add("Mul", groups, self.reshaped(scales, -1, 1, inner))
            values = self.reshaped(values, *shape)
        if dtype != torch.float32:
            self.add("Cast", self.add("Cast", values, to=_FLOATS[dtype]), to=TensorProto.FLOAT)
        self.nodes[-1].output[0] = name
        if len(shape) == 2:
            self.matrices[name] = weight, weight.input_axis

    def add_in_integers(self, node: onnx.NodeProto) -> bool:
        """Add nodes that take the place of `node`, if it can work on a matrix's integers."""
        first, second, bias = [*node.input, "", "", ""][:3]
        options = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if node.op_type == "Transpose" and first in self.matrices:
            weight, axis = self.matrices[first]
            self.matrices[node.output[0]] = weight, options.get("perm", [1, 0]).index(axis)
            return False
        if node.op_type == "Gather" and first in self.matrices and not options.get("axis"):
            weight, axis = self.matrices[first]
            if not (axis == weight.input_axis == 1 and weight.scales.shape[1] == 1):
                return False
            # An embedding's rows are scaled as they are read, so its table stays a byte a weight.
            rows, scales = (self.add("Gather", part, second) for part in self._stored[id(weight)])
            self.add("Mul", self.add("Cast", rows, to=TensorProto.FLOAT), scales)
        elif node.op_type in ("MatMul", "Gemm") and second in self.matrices:
            weight, axis = self.matrices[second]
            plain = options.get("alpha", 1) == options.get("beta", 1) == 1
            # A scale must be the same all along a sum, or along each block of it.
            if not plain or options.get("transA") or axis != options.get("transB", 0):
                return False
            if weight.scales.shape[weight.input_axis] == 1:
                product = self._by_channel(first, weight)
            elif weight.group_size % _SMALLEST_BLOCK == 0:
                product = self._by_block(first, weight)
            else:
                return False
            if bias:
                self.add("Add", product, bias)
            self.int8_layers[weight.names[0]] = None
        else:
            return False
        self.nodes[-1].output[0] = node.output[0]
        return True

    def _unsigned(self, integers: str, offset: int) -> str:
        wide = self.add("Cast", integers, to=TensorProto.FLOAT)
        return self.add("Add", wide, self.constant(offset, np.float32))

    def _by_channel(self, inputs: str, weight: IntegerWeight) -> str:
        """The runtime fuses these nodes into one."""
        integers, scales = self._stored[id(weight)]
        if weight.input_axis == 1:
            integers = self.add("Transpose", integers)
        zero = self.constant(0, np.int8)
        # Without VNNI, x86 adds two products of uint8 and int8 in 16 bits, which 8-bit weights
        # overflow. Its product of two uint8 is slower, but exact.
        if weight.bits == 8:
            integers = self.add("Cast", self._unsigned(integers, 128), to=TensorProto.UINT8)
            zero = self.constant(128, np.uint8)
        narrow = self.add("DynamicQuantizeLinear", inputs)
        self.nodes[-1].output.extend([f"{narrow}.scale", f"{narrow}.zero"])
        sums = self.add("MatMulInteger", narrow, integers, f"{narrow}.zero", zero)
        both = self.add("Mul", f"{narrow}.scale", self.reshaped(scales, -1))
        return self.add("Mul", self.add("Cast", sums, to=TensorProto.FLOAT), both)

    def _by_block(self, inputs: str, weight: IntegerWeight) -> str:
        """The runtime's own product, whose layout is computed on loading from the stored one."""
        parts, axis = self._stored[id(weight)], weight.input_axis
        integers, scales = parts if axis == 1 else (self.add("Transpose", part) for part in parts)
        depth, outputs = weight.integers.shape[axis], weight.integers.shape[1 - axis]
        bits, block = max(4, _width(weight)), math.gcd(weight.group_size, _LARGEST_BLOCK)
        levels = self._unsigned(integers, 2 ** (bits - 1))
        if bits == 4:  # Two to a byte, with the first in the low bits.
            pairs = self.reshaped(levels, -1, 2)
            levels = self.add("MatMul", pairs, self.constant([[1], [16]], np.float32))
        packed = self.add("Cast", levels, to=TensorProto.UINT8)
        repeats = self.constant([1, weight.group_size // block])
        scales = self.add("Tile", self.reshaped(scales, -1, 1), repeats)
        return self.add(
            "MatMulNBits",
            inputs,
            self.reshaped(packed, outputs, depth // block, -1),
            self.reshaped(scales, outputs, -1),
            domain=_RUNTIME_DOMAIN,
            K=depth,
            N=outputs,
            bits=bits,
            block_size=block,
            accuracy_level=4,  # The inputs are rounded to int8.
        )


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
