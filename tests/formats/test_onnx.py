"""`to_onnx`, judged by ONNX Runtime with its default options."""

import copy
import threading
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_sdr import Rounding, WeightNoiseCallback, round_weights, to_onnx, to_torchao
from lightning_sdr._errors import RefusalError
from lightning_sdr._versions import is_older
from tests.helpers import quiet_trainer

PATH = Path("model.onnx")
SIGNED = Rounding(4, grid="signed")


class Conv1D(nn.Module):
    """Stores (inputs, outputs), as GPT-2's layer of this name does."""

    def __init__(self, inputs=32, outputs=32):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 6)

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


class Text(nn.Module):
    """Two inputs and two outputs, and an embedding that is also the output layer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.words = nn.Embedding(2000, 96), nn.Linear(96, 2000, bias=False)
        self.words.weight = self.embedding.weight
        self.mix, self.head = Conv1D(96, 96), nn.Linear(96, 5)

    def forward(self, ids, mask):
        hidden = self.mix(self.embedding(ids)).tanh() * mask[..., None]
        return self.words(hidden), self.head(hidden.mean(1))


def text(batch, length):
    return torch.randint(2000, (batch, length)), torch.rand(batch, length)


def rounded(model, rule, **selection):
    model = copy.deepcopy(model).eval()
    round_weights(model, rule, **selection)
    return model.float()


def in_runtime(*inputs):
    session = onnxruntime.InferenceSession(PATH)
    feed = {entry.name: t.numpy() for entry, t in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def assert_computes(expected, *inputs):
    outputs = expected(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    torch.testing.assert_close(in_runtime(*inputs), outputs, rtol=1e-4, atol=2e-5)


def operators_that_run(path=PATH):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load("optimized.onnx").graph.node)


def integer_types():
    tensors = onnx.load(PATH).graph.initializer
    return [onnx.TensorProto.DataType.Name(t.data_type) for t in tensors if ".integers" in t.name]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rule_of(bits, group_size=None, grid="signed"):
    if bits == 2 and is_older("onnx", "1.20"):
        pytest.skip("needs ONNX's 2-bit type")
    return Rounding(bits, group_size=group_size, grid=grid)


@pytest.mark.parametrize(
    ("bits", "group_size", "grid", "dtype", "stored"),
    [
        (4, 32, "signed", torch.float32, "INT4"),
        (3, None, "torchao", torch.bfloat16, "INT4"),
        slow(2, 16, "signed", torch.float32, "INT2"),
        slow(4, None, "signed", torch.float16, "INT4"),
        slow(4, None, "torchao", torch.float32, "INT4"),
        slow(8, 32, "signed", torch.bfloat16, "INT8"),
        slow(5, 32, "signed", torch.float32, "INT8"),
    ],
)
def test_the_runtime_computes_the_rounded_model_from_integers(
    bits, group_size, grid, dtype, stored
):
    model, rule = Layers().to(dtype), rule_of(bits, group_size, grid)
    images, uneven = torch.randn(2, 16, 6, 6), "convolutions.[02].*" if group_size else None
    to_onnx(model, rule, PATH, images.to(dtype), exclude=uneven)
    assert_computes(rounded(model, rule, exclude=uneven), images)
    onnx.checker.check_model(PATH, full_check=True)
    assert integer_types() == [stored] * (4 if group_size else 6)
    assert b"test_onnx.py" not in PATH.read_bytes()


@pytest.mark.skipif(is_older("torch", "2.6"), reason="its stock export is not optimised")
def test_after_loading_the_runtime_runs_what_it_runs_for_a_stock_export():
    model, images = Layers().eval(), (torch.randn(2, 16, 6, 6),)
    to_onnx(model, SIGNED, PATH, images)
    torch.onnx.export(model, images, dynamo=True, optimize=True, verbose=False).save("stock.onnx")
    assert operators_that_run() == operators_that_run("stock.onnx")


@pytest.mark.parametrize("int8", [False, True])
def test_shapes_are_dynamic_and_a_tied_embedding_is_stored_once(int8):
    model, (ids, mask) = Text(), text(2, 3)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    options = {"dynamic_shapes": {"ids": axes, "mask": axes}, "output_names": ["words", "label"]}
    to_onnx(model, SIGNED, PATH, (ids,), kwargs={"mask": mask}, int8_activations=int8, **options)
    assert [output.name for output in onnx.load(PATH).graph.output] == ["words", "label"]
    assert PATH.stat().st_size < 0.6 * sum(weight.numel() for weight in model.parameters())
    for inputs in (text(1, 1), text(5, 7)):
        if int8:
            assert distance(in_runtime(*inputs), rounded(model, SIGNED)(*inputs)) < 0.05
        else:
            assert_computes(rounded(model, SIGNED), *inputs)


def distance(outputs, expected):
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(outputs, expected, strict=True))


@pytest.mark.parametrize(
    ("bits", "group_size", "operator"),
    [
        (4, None, "DynamicQuantizeMatMul"),
        (4, 32, "MatMulNBits"),
        slow(2, None, "DynamicQuantizeMatMul"),
        slow(8, None, "DynamicQuantizeMatMul"),
        slow(2, 16, "MatMulNBits"),
        slow(3, 48, "MatMulNBits"),
        slow(8, 32, "MatMulNBits"),
    ],
)
def test_linear_layers_multiply_in_integers_and_the_difference_is_reported(
    bits, group_size, operator, caplog
):
    model, rule, inputs = Text(), rule_of(bits, group_size), text(4, 6)
    report = to_onnx(model, rule, PATH, inputs, int8_activations=True)
    measured = distance(in_runtime(*inputs), rounded(model, rule)(*inputs))
    assert 1e-4 < measured < 0.05
    assert report.difference == pytest.approx(measured, rel=1e-3)
    assert f"{report.difference:.2%}" in caplog.text
    assert sorted(report.int8_layers) == ["embedding.weight", "head.weight", "mix.weight"]
    running = operators_that_run()
    assert running[operator] == 3
    assert not running.keys() & {"MatMul", "Gemm", "FusedMatMul", "FusedGemm"}


@pytest.mark.parametrize(("bits", "group_size"), [(7, None), (8, None), (8, 32)])
def test_the_largest_weights_and_inputs_do_not_overflow(bits, group_size):
    """This can fail only on an x86 CPU without VNNI."""
    layer, inputs = nn.Linear(64, 16, bias=False), torch.ones(4, 64)
    nn.init.ones_(layer.weight)
    to_onnx(layer, rule_of(bits, group_size), PATH, inputs, int8_activations=True)
    torch.testing.assert_close(in_runtime(inputs), [torch.full((4, 16), 64.0)], rtol=1e-3, atol=0)


class Backwards(nn.Linear):
    def forward(self, inputs):
        return inputs @ self.weight


@pytest.mark.parametrize(("kind", "group_size"), [(Backwards, None), (nn.Linear, 8)])
def test_a_product_that_no_integer_kernel_fits_stays_exact(kind, group_size):
    layer, rule, inputs = kind(32, 32), rule_of(4, group_size), torch.randn(3, 32)
    assert not to_onnx(layer, rule, PATH, inputs, int8_activations=True).int8_layers
    assert_computes(rounded(layer, rule), inputs)


@pytest.mark.parametrize("own_grid", [True, False])
def test_a_weight_without_integers_is_stored_rounded_and_named(own_grid):
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.rand(3, 8)
    model[0].weight.data[0, 0] = -torch.inf
    rule = Rounding(quantizer=lambda weight: (weight * 4).round() / 4) if own_grid else SIGNED
    with pytest.warns(UserWarning, match=r"'0\.weight'.* as rounded floats"):
        report = to_onnx(model, rule, PATH, inputs)
    assert report.floats == ["0.weight", "2.weight"][: 1 + own_grid]
    assert_computes(rounded(model, rule), inputs)


class Views(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.transposed = self.weight.data.T
        self.unused = torch.jit.script(nn.Linear(2, 2))

    def forward(self, inputs):
        return super().forward(inputs) @ self.transposed, self.weight


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_a_weight_that_is_viewed_or_returned_is_rounded_there_too():
    model, expected, inputs = Views(), Views(), torch.randn(3, 8)
    to_onnx(model, SIGNED, PATH, inputs, include="weight")
    assert torch.equal(model.transposed, expected.transposed)
    assert model.unused.training
    round_weights(expected, SIGNED, include="weight")
    assert_computes(expected, inputs)


def test_a_model_of_torchaos_integers_is_written_and_keeps_them():
    pytest.importorskip("torchao")
    model, inputs = Text(), text(2, 3)
    expected = rounded(model, SIGNED)
    weight = to_torchao(model, SIGNED).head.weight
    to_onnx(model, SIGNED, PATH, inputs)
    assert_computes(expected, *inputs)
    assert integer_types() == ["INT4"] * 3
    assert model.head.weight is weight


@pytest.mark.parametrize("channels", [16, 5], ids=["written", "refused"])
def test_the_model_is_left_as_it_was(channels):
    def facts():
        tensors = model.state_dict(keep_vars=True).values()
        modes = [module.training for module in model.modules()]
        return modes, [(id(t), t.data_ptr(), t.dtype, id(t.grad), t.tolist()) for t in tensors]

    model = Layers().bfloat16()
    model.lock = threading.Lock()  # It cannot be copied.
    model(torch.randn(2, 16, 6, 6).bfloat16()).sum().backward()
    model.head.eval()
    before, images, random = facts(), torch.zeros(2, channels, 6, 6), torch.get_rng_state()
    if channels == 16:
        to_onnx(model, SIGNED, PATH, images)
    else:
        with pytest.raises(RefusalError, match=r"cannot trace Layers\.forward on these args"):
            to_onnx(model, SIGNED, PATH, images)
    assert facts() == before
    assert torch.equal(torch.get_rng_state(), random)
    assert PATH.exists() == (channels == 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "taken"}, "taken exists already"),
        ({"path": None}, "path must name a new file"),
        ({"rule": None}, "rule must be one that rounds"),
        ({"include": "wieght"}, "matches no parameter"),
        ({"int8_activations": "no"}, "int8_activations must be one of"),
        ({"external_data": True}, "leave out external_data=True"),
        ({"dynamo": False}, "leave out dynamo=False"),
        ({"opset_version": 18}, "opset_version must be at least 21"),
    ],
)
def test_a_refusal_writes_nothing(options, message):
    Path("taken").write_text("mine")
    with pytest.raises(RefusalError, match=message):
        to_onnx(nn.Linear(4, 4), **{"rule": SIGNED, "path": PATH} | options, args=torch.ones(1, 4))
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"taken": "mine"}


class Learner(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images)

    def training_step(self, images):
        return self(images).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


IMAGES = torch.randn(16, 16, 6, 6, generator=torch.Generator().manual_seed(0))


def fitted(network, *callbacks):
    model, trainer = Learner(network), quiet_trainer(*callbacks, max_epochs=1)
    trainer.fit(model, DataLoader(IMAGES, 4))
    return model, trainer.predict(model, DataLoader(IMAGES, 16))


def test_a_callback_writes_what_all_callbacks_predicted():
    first = WeightNoiseCallback(Rounding(3), include="*.convolutions.*")
    second = WeightNoiseCallback(Rounding(8, group_size=16), include="*.head.*", name="head")
    model, predicted = fitted(Layers(), first, second)
    before = copy.deepcopy(model.state_dict())
    second.to_onnx(PATH, IMAGES)
    torch.testing.assert_close(in_runtime(IMAGES), predicted, rtol=1e-4, atol=2e-5)
    assert Counter(integer_types()) == {"INT4": 3, "INT8": 1}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_callback_that_kept_the_exact_weights_writes_the_rounded_model():
    callback = WeightNoiseCallback(SIGNED, exclude="*.unused.*", evaluate_rounded=False)
    model, _ = fitted(Layers(), callback)
    callback.to_onnx(PATH, IMAGES)
    callback.round_weights()
    assert_computes(model.eval(), IMAGES)


@pytest.mark.parametrize("merge_lora", [True, False])
def test_lora_is_merged_only_if_it_was_trained_so(merge_lora):
    peft = pytest.importorskip("peft")
    network = peft.get_peft_model(Layers(), peft.LoraConfig(r=2, target_modules=["head"]))
    callback = WeightNoiseCallback(SIGNED, frozen=True, merge_lora=merge_lora)
    _, predicted = fitted(network, callback)
    callback.to_onnx(PATH, IMAGES)
    torch.testing.assert_close(in_runtime(IMAGES), predicted, rtol=1e-4, atol=2e-5)
    assert integer_types() == ["INT4"] * (6 if merge_lora else 8)


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [None, 32])
def test_a_4_bit_resnet_takes_a_sixth_of_its_floats(group_size):
    from torchvision.models import resnet18

    model, rule = resnet18(num_classes=10), Rounding(4, group_size=group_size, grid="signed")
    first, images = "conv1.weight" if group_size else None, torch.randn(1, 3, 32, 32) / 10
    to_onnx(model, rule, PATH, images, exclude=first)
    assert_computes(rounded(model, rule, exclude=first), images)
    assert PATH.stat().st_size < sum(weight.nbytes for weight in model.parameters()) / 6
