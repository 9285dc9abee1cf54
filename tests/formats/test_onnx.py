"""Integers in an ONNX graph, judged by ONNX Runtime with its default options."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from lightning_sdr import Rounding, round_weights
from lightning_sdr._versions import is_older
from lightning_sdr.formats.integers import integer_weights
from lightning_sdr.formats.onnx import to_onnx


class Conv1D(nn.Module):
    """Stores (inputs, outputs), as GPT-2's layer of this name does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 32) / 6)

    def forward(self, values):
        return values @ self.weight


class Layers(nn.Module):
    """Each way in which an exported graph reads a weight."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(16, 32, 3, bias=False),
            nn.BatchNorm2d(32),
            nn.Conv2d(32, 32, 3, groups=32),
            nn.ConvTranspose2d(32, 32, 2),
        )
        self.tokens, self.twin, self.head = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.twin.weight = self.tokens.weight
        self.each_token, self.unused = Conv1D(), nn.Linear(32, 3)
        self.convolutions[1].running_var.uniform_(0.1, 2)

    def forward(self, images):
        tokens = self.convolutions(images).flatten(2).transpose(1, 2)
        return self.head(self.each_token(self.twin(self.tokens(tokens))).mean(1))


def exported(model, rule, inputs, dtype=torch.float32, **selection):
    round_weights(model.eval().to(dtype), rule, **selection)
    weights = integer_weights(model.float(), rule, **selection)
    rounded = {name: weight for weight in weights for name in weight.names}
    content = to_onnx(torch.export.export(model, (inputs,)), rounded, takes="x", gives="y")
    (got,) = onnxruntime.InferenceSession(content).run(["y"], {"x": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), model(inputs), rtol=1e-5, atol=1e-6)
    return content


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("bits", "group_size", "grid", "dtype", "stored"),
    [
        (4, 32, "signed", torch.float32, "INT4"),
        slow(3, None, "torchao", torch.bfloat16, "INT4"),
        slow(2, 16, "signed", torch.float32, "INT2"),
        slow(4, None, "signed", torch.float16, "INT4"),
        slow(4, 32, "torchao", torch.float32, "INT4"),
        slow(8, 32, "signed", torch.bfloat16, "INT8"),
        slow(5, 32, "signed", torch.float32, "INT8"),
    ],
)
def test_the_runtime_computes_the_rounded_model_from_integers(
    bits, group_size, grid, dtype, stored
):
    if bits == 2 and is_older("onnx", "1.20"):
        pytest.skip("needs ONNX's 2-bit type")
    rule = Rounding(bits, group_size=group_size, grid=grid)
    uneven = "convolutions.[02].*" if group_size else None
    content = exported(Layers(), rule, torch.randn(2, 16, 6, 6), dtype, exclude=uneven)
    model = onnx.load_from_string(content)
    # The exporter of torch 2.5 declares wrong shapes for some of its own nodes.
    onnx.checker.check_model(model, full_check=not is_older("torch", "2.6"))
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    sources = [node.input[0] for node in model.graph.node if node.op_type == "DequantizeLinear"]
    assert len(sources) >= (4 if group_size else 6)
    assert {types[source] for source in sources} == {getattr(onnx.TensorProto, stored)}
    assert b"test_onnx.py" not in content


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [None, 32])
def test_a_4_bit_resnet_takes_a_sixth_of_its_floats(group_size):
    from torchvision.models import resnet18

    model, rule = resnet18(num_classes=10), Rounding(4, group_size=group_size, grid="signed")
    first = "conv1.weight" if group_size else None
    content = exported(model, rule, torch.randn(1, 3, 32, 32) / 10, exclude=first)
    assert len(content) < sum(weight.nbytes for weight in model.parameters()) / 6
