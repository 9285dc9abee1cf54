"""`to_torchao` gives a model that computes what the rounded floats do, however it reads them."""

import copy
import io
import lzma

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn import functional

pytest.importorskip("torchao")

import transformers as hf
from torchao.quantization import IntxUnpackedToInt8Tensor

from lightning_sdr import Rounding, WeightNoiseCallback, round_weights, save_pretrained, to_torchao
from lightning_sdr.data import DigitsDataModule
from lightning_sdr.integrations.transformers import WeightNoiseCallback as HfCallback
from lightning_sdr.models import LitMLP
from tests.formats.support import IDS, Q4_0, assert_same, output, rounded_copy, snapshot, tiny


def check_hand_off(model, rule, inputs):
    expected = output(rounded_copy(model, rule), inputs)
    assert to_torchao(model, rule) is model
    assert_same(output(model, inputs), expected)
    return expected


def saved(value):
    torch.save(value, stream := io.BytesIO())
    stream.seek(0)
    return stream


def convnet():
    grey, depthwise = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3, groups=8, padding="same")
    return nn.Sequential(grey, depthwise, nn.Conv2d(8, 4, 1), nn.Flatten(), nn.Linear(16, 1))


@pytest.mark.parametrize("already", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("grid", ["torchao", "signed"])
@pytest.mark.parametrize("bits", [2, 8])
def test_grey_and_depthwise_convolutions_become_integers(bits, grid, dtype, already):
    model, rule, images = convnet().to(dtype), Rounding(bits, grid=grid), torch.randn(2, 1, 4, 4)
    expected = output(rounded_copy(model, rule), images.to(dtype))
    if already:
        round_weights(model, rule)
    to_torchao(model, rule)
    assert_same(output(model, images.to(dtype)), expected)
    assert {model[at].weight.target_dtype for at in (0, 1, 2, 4)} == {getattr(torch, f"int{bits}")}


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(32, 32), read

    def forward(self, values):
        return self.read(values, self.layer.weight, self.layer.bias)


READINGS = {
    "transposed": lambda x, w, b: x @ w.T,
    "keywords": lambda x, w, b: functional.linear(input=x, weight=w, bias=b),
    "bias by keyword": lambda x, w, b: functional.linear(x, w, bias=b),
    "as the input": lambda x, w, b: functional.linear(w, x),
    "sliced": lambda x, w, b: x[:, 3:9] @ w[:5, 3:9].t() + w[7, :5],
    "joined": lambda x, w, b: functional.linear(x, torch.cat([w, w * 2])),
    "normalised": lambda x, w, b: functional.linear(x, functional.normalize(w)),
    "einsum": lambda x, w, b: torch.einsum("bi,oi->bo", x, w.detach()),
    "cast": lambda x, w, b: x.double() @ w.double() + (x.bfloat16() @ w.to(torch.bfloat16)),
    "reshaped": lambda x, w, b: functional.conv1d(x[..., None], w.data.view(32, 32, 1)),
    "added in place": lambda x, w, b: x.clone().add_(w[:2]),
}


@pytest.mark.parametrize("reading", READINGS)
def test_code_that_reads_a_weight_itself_gets_its_values(reading):
    model, inputs = Reader(READINGS[reading]), torch.randn(2, 32)
    expected = check_hand_off(model, Q4_0, inputs)
    assert isinstance(model.layer.weight, IntxUnpackedToInt8Tensor)
    with torch.inference_mode():
        assert_same(model(inputs), expected)
    model(inputs.requires_grad_()).sum().backward()
    assert inputs.grad.any()


class Doubled(nn.Linear):
    def forward(self, values):
        return 2 * functional.linear(values, self.weight, bias=self.bias)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: nn.Sequential(Doubled(32, 32), nn.Linear(32, 4)), torch.ones(2, 32)),
        (lambda: nn.Sequential(nn.Embedding(96, 32, max_norm=1), nn.Linear(32, 4)), IDS),
        (lambda: nn.TransformerEncoderLayer(32, 2, 32), torch.eye(32)[None, :3]),
        (lambda: tiny("falcon"), IDS),
        (lambda: tiny("gpt2"), IDS),
    ],
)
def test_the_saved_state_holds_torchaos_own_tensors_and_runs_in_a_new_model(make, inputs):
    model = make()
    expected = check_hand_off(model, Q4_0, inputs)
    file = saved(model.state_dict())
    assert b"lightning_sdr" not in file.getvalue()
    state = torch.load(file, weights_only=True)
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor, IntxUnpackedToInt8Tensor}
    fresh = make()
    fresh.load_state_dict(state, assign=True)
    torch.testing.assert_close(output(fresh, inputs), expected)


def test_a_tied_weight_stays_one():
    model = tiny(vocab_size=4096, tie_word_embeddings=True)
    check_hand_off(model, Rounding(4), IDS)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(saved(model.state_dict()).getvalue()) < 1.4 * 4096 * 64


def test_the_model_can_be_copied_moved_cast_and_exported():
    model, images = convnet(), torch.randn(2, 1, 4, 4)
    floats = rounded_copy(model, Rounding(4))
    expected = check_hand_off(model, Rounding(4), images)
    assert_same(output(to_torchao(copy.deepcopy(model).cpu(), Rounding(4)), images), expected)
    assert_same(output(torch.load(saved(model), weights_only=False), images), expected)
    assert_same(torch.export.export(model, (images,)).module()(images), expected)
    assert copy.deepcopy(model).to("meta")[0].weight.qdata.is_meta
    assert_same(*(output(each.double(), images.double()) for each in (model, floats)))


def test_dtypes_that_torchao_cannot_compute_keep_their_rounded_floats():
    check_hand_off(convnet().double(), Rounding(3), torch.randn(2, 1, 4, 4).double())
    round_weights(narrow := nn.Linear(32, 8).bfloat16(), Rounding(3))
    check_hand_off(narrow.float(), Rounding(3), torch.randn(2, 32))


@pytest.mark.slow
def test_a_compiled_model_and_autocast_compute_the_same():
    model, inputs = Reader(READINGS["transposed"]), torch.randn(2, 32)
    model = nn.Sequential(model, nn.Linear(32, 4))
    floats, expected = rounded_copy(model, Q4_0), check_hand_off(model, Q4_0, inputs)
    with torch.autocast("cpu"):
        assert_same(output(model, inputs), output(floats, inputs))
    assert_same(output(torch.compile(model, backend="aot_eager"), inputs), expected)


def test_a_refusal_leaves_the_whole_model_exact():
    model = convnet()
    model[4].weight.data[0, 0] = torch.inf
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"4\.weight"):
        to_torchao(model, Rounding(4))
    assert_same(model.state_dict(), before)


def test_integers_can_be_loaded_but_floats_are_refused_before_anything_is_written():
    model, other, images = convnet(), convnet(), torch.randn(2, 1, 4, 4)
    expected = check_hand_off(model, Rounding(4), images)
    with pytest.raises(ValueError, match="load the checkpoint before to_torchao"):
        model.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="cannot be changed"):
        model[0].weight.mul_(2)
    with pytest.raises(ValueError, match="cannot be changed"):
        model[0].weight.data[0] = 0
    assert_same(output(model, images), expected)
    to_torchao(other, Rounding(4)).load_state_dict(torch.load(saved(model.state_dict())))
    assert_same(output(other, images), expected)


def test_a_trainer_tests_the_converted_model_and_explains_its_float_checkpoint():
    model, data = LitMLP(hidden_sizes=[16]), DigitsDataModule(batch_size=512)
    callback = WeightNoiseCallback(Rounding(2))
    trainer = Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], logger=False)
    trainer.fit(model, data)
    expected = trainer.test(model, data)
    callback.to_torchao()
    assert trainer.test(model, data) == expected
    with pytest.raises(ValueError, match="to_torchao"):
        trainer.test(model, data, ckpt_path="best")


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_converted_model_is_saved_the_hugging_face_way_or_packed(kind, tmp_path):
    model, callback = tiny(kind, tie_word_embeddings=True), HfCallback(Q4_0)
    arguments = hf.TrainingArguments("out", use_cpu=True, max_steps=1, report_to=[])
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    trainer = hf.Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
    trainer.train()
    expected = output(callback.to_torchao())
    model.save_pretrained("own")
    trainer.save_model("trainer")
    callback.save_pretrained("callback")
    save_pretrained(model, Q4_0, "function")
    for folder in ("own", "trainer", "callback", "function"):
        assert_same(output(type(model).from_pretrained(folder)), expected)
    sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("own", "callback")]
    assert sizes[1] < sizes[0] / 3


def test_a_compressed_state_takes_little_more_than_its_bits():
    model = to_torchao(LitMLP(hidden_sizes=[256, 256]), Rounding(3, group_size=32))
    size = len(lzma.compress(saved(model.state_dict()).getvalue()))
    # Three bits a weight, one more for each group's float32 scale, and the biases.
    assert 8 * size / sum(parameter.numel() for parameter in model.parameters()) < 4.5
