"""`save_pretrained`, judged by what `from_pretrained` makes of the folder."""

import json
import weakref

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_sdr import Rounding, WeightNoiseCallback, round_weights, save_pretrained

pytest.importorskip("compressed_tensors")

import gguf
import transformers as hf

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import WriteError
from lightning_sdr.formats import packing
from lightning_sdr.integrations.transformers import WeightNoiseCallback as HfCallback
from tests.formats.support import IDS, Q4_0, assert_same, output, rounded_copy, snapshot, tiny
from tests.helpers import run_two_processes


def stored(folder):
    return load_file(folder / "model.safetensors")


def bits_a_weight(folder, model):
    return 8 * sum(tensor.nbytes for tensor in stored(folder).values()) / model.num_parameters()


def check_round_trip(model, rule, folder, inputs=None, **selection):
    expected = rounded_copy(model, rule, **selection)
    save_pretrained(model, rule, folder, **selection)
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(output(loaded, **inputs or {}), output(expected, **inputs or {}))
    return loaded


@pytest.mark.parametrize("exclude", [None, "*embed*"])
@pytest.mark.parametrize(
    ("bits", "group_size", "grid", "dtype"),
    [
        (2, 32, "signed", torch.float32),
        (3, 32, "signed", torch.float32),
        (4, 32, "signed", torch.bfloat16),
        (8, 16, "signed", torch.float16),
        (4, None, "signed", torch.float32),
        (3, None, "torchao", torch.bfloat16),
        (5, 32, "torchao", torch.float32),
    ],
)
def test_the_loaded_model_computes_exactly_what_was_evaluated(
    tmp_path, bits, group_size, grid, dtype, exclude
):
    rule = Rounding(bits, group_size=group_size, grid=grid)
    loaded = check_round_trip(tiny(dtype=dtype), rule, tmp_path, exclude=exclude)
    assert loaded.dtype == dtype
    assert stored(tmp_path)["lm_head.weight_packed"].nbytes == 96 * 64 * bits / 8


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_decoders_folder_generates_gives_its_backbone_and_takes_an_adapter(tmp_path, kind):
    from peft import LoraConfig, get_peft_model

    model, body = tiny(kind, head_dim=32), {"include": "*_proj.weight"}
    loaded = check_round_trip(model, Q4_0, tmp_path, **body)
    expected = rounded_copy(model, Q4_0, **body)
    assert_same(*(each.generate(IDS, max_new_tokens=3) for each in (loaded, expected)))
    assert_same(output(hf.AutoModel.from_pretrained(tmp_path)), output(expected.model))
    adapted = get_peft_model(type(model).from_pretrained(tmp_path), LoraConfig(r=2))
    assert_same(output(adapted), output(expected))


@pytest.mark.parametrize(
    ("group_size", "exclude"), [(32, None), (None, None), (32, "*.experts.*"), (32, "*down_proj")]
)
def test_experts_that_the_loader_takes_apart_arrive(tmp_path, group_size, exclude):
    model = tiny("llama4_text", head_dim=32, intermediate_size_mlp=96, num_local_experts=2)
    rule = Rounding(4, group_size=group_size, grid="signed")
    save_pretrained(model, rule, tmp_path, exclude=exclude)
    got = output(hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    expected = output(rounded_copy(model, rule, exclude=exclude))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert exclude or bits_a_weight(tmp_path, model) < 5.2


def test_a_folder_that_the_loader_cannot_open_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.LlamaForCausalLM, "from_pretrained", lambda folder: {}["a key"])
    with pytest.raises(RefusalError, match=r"cannot load .*a key.*packed=False"):
        save_pretrained(tiny(), Q4_0, tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("lost", ["lm_head.weight", "model.norm.weight"])
def test_a_folder_from_which_a_weight_does_not_arrive_is_refused(tmp_path, monkeypatch, lost):
    def forgetful(*arguments, pack=packing.pack):
        tensors, config = pack(*arguments)
        return {key: t for key, t in tensors.items() if not key.startswith(lost)}, config

    monkeypatch.setattr(packing, "pack", forgetful)
    model = tiny()
    nn.init.normal_(model.model.norm.weight)
    random = torch.get_rng_state()
    with pytest.raises(RefusalError, match=f"values for '{lost}' from .*packed=False"):
        save_pretrained(model, Q4_0, tmp_path / "out")
    assert not any(tmp_path.iterdir())
    assert_same(torch.get_rng_state(), random)


def test_no_other_copy_of_the_weights_is_alive_while_the_folder_is_checked(tmp_path, monkeypatch):
    made, alive = [], []

    def values_of(entry, original=packing.values_of):
        if (values := original(entry)) is not entry:
            made.append(weakref.ref(values))
        return values

    def load(folder, original=hf.GPT2LMHeadModel.from_pretrained):
        alive.extend(reference() is not None for reference in made)
        return original(folder)

    monkeypatch.setattr(packing, "values_of", values_of)
    monkeypatch.setattr(hf.GPT2LMHeadModel, "from_pretrained", load)
    save_pretrained(tiny("gpt2"), Q4_0, tmp_path)
    assert set(alive) == {False}


@pytest.mark.parametrize("packed", [True, False])
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, packed):
    resource = pytest.importorskip("resource")
    model, limits = tiny(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(WriteError, match=r"^Cannot write .*out: File too large\.$"):
            save_pretrained(model, Q4_0, tmp_path / "out", packed=packed)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("grid", ["signed", "torchao"])
def test_weights_that_are_rounded_already_are_stored_as_they_are(tmp_path, grid):
    model, rule = tiny(), Rounding(2, group_size=16, grid=grid)
    round_weights(model, rule)
    save_pretrained(model, rule, tmp_path)
    assert_same(output(type(model).from_pretrained(tmp_path)), output(model))


def test_a_tied_embedding_is_packed_once_and_tied_again(tmp_path):
    model = tiny(tie_word_embeddings=True, vocab_size=1024)
    loaded = check_round_trip(model, Q4_0, tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert bits_a_weight(tmp_path, model) < 5.1


def test_an_exact_embedding_that_came_from_bfloat16_takes_16_bits(tmp_path):
    model = tiny(tie_word_embeddings=True, dtype=torch.bfloat16).float()
    model.model.rotary_emb = tiny().model.rotary_emb
    check_round_trip(model, Q4_0, tmp_path, exclude="lm_head.*")
    assert [t.nbytes for t in stored(tmp_path).values() if t.shape[0] == 96 and t.dim() == 2].count(
        96 * 64 * 2
    ) == 1


def test_weights_tied_by_hand_reach_both_layers(tmp_path):
    model = tiny()
    model.lm_head.weight = model.model.embed_tokens.weight
    check_round_trip(model, Q4_0, tmp_path)


@pytest.mark.parametrize("group_size", [32, None])
def test_the_transposed_layers_of_gpt2_are_packed(tmp_path, group_size):
    check_round_trip(tiny("gpt2"), Rounding(3, group_size=group_size, grid="signed"), tmp_path)
    assert stored(tmp_path)["transformer.h.0.mlp.c_fc.weight_packed"].nbytes == 64 * 256 * 3 / 8


def test_stacked_experts_are_packed_or_left_exact(tmp_path):
    model = tiny("mixtral", num_local_experts=4)
    check_round_trip(model, Q4_0, tmp_path / "all")
    assert bits_a_weight(tmp_path / "all", model) < 5.1
    check_round_trip(model, Q4_0, tmp_path / "some", exclude="*experts*")


def test_weights_that_the_format_cannot_hold_are_stored_rounded(tmp_path):
    check_round_trip(tiny("gpt_oss", num_local_experts=4, head_dim=32), Q4_0, tmp_path)


def test_a_model_whose_parts_are_called_one_by_one_generates(tmp_path):
    sizes = {"d_kv": 32, "d_ff": 64, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    model, rule = tiny("t5", hf.AutoModelForSeq2SeqLM, **sizes), Rounding(4, grid="signed")
    check_round_trip(model, rule, tmp_path, {"decoder_input_ids": IDS})
    models = (type(model).from_pretrained(tmp_path), rounded_copy(model, rule))
    assert_same(*(each.generate(IDS, max_new_tokens=3) for each in models))


@pytest.mark.parametrize("packed", [True, False])
def test_the_model_is_left_as_it_was(tmp_path, packed):
    model = tiny(dtype=torch.bfloat16).train()
    before, config, random = snapshot(model), model.config.to_dict(), torch.get_rng_state()
    save_pretrained(model, Q4_0, tmp_path, packed=packed)
    assert_same(model.state_dict(), before)
    assert_same(torch.get_rng_state(), random)
    assert model.config.to_dict() == config
    assert model.config is model.model.config
    assert model.training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unpacked_is_a_plain_float32_folder(tmp_path, dtype):
    model = tiny(dtype=dtype, tie_word_embeddings=True)
    save_pretrained(model, Q4_0, tmp_path, packed=False)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert "lm_head.weight" not in stored(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same(loaded.state_dict(), rounded_copy(model, Q4_0).float().state_dict())


def test_unpacked_values_pass_through_q4_0_unchanged(tmp_path):
    save_pretrained(tiny(), Q4_0, tmp_path, packed=False)
    matrices = [tensor.numpy() for tensor in stored(tmp_path).values() if tensor.dim() == 2]
    kind = gguf.GGMLQuantizationType.Q4_0
    assert len(matrices) == 9
    for matrix in matrices:
        assert np.array_equal(gguf.dequantize(gguf.quantize(matrix, kind), kind), matrix)


def test_no_file_is_overwritten(tmp_path):
    tiny().save_pretrained(tmp_path / "mine")
    (tmp_path / "file").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("mine", "file"):
        with pytest.raises(ValueError, match=f"{name} exists already"):
            save_pretrained(tiny(), Q4_0, tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("make", "rule", "message"),
    [
        (lambda: nn.Linear(32, 4), Q4_0, "needs a Hugging Face model"),
        (lambda: nn.ModuleDict({"a": tiny(), "b": tiny()}), Q4_0, "'a', 'b' all have"),
        (tiny, Rounding(quantizer=torch.round), "no integers"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, make, rule, message):
    with pytest.raises(ValueError, match=message):
        save_pretrained(make(), rule, tmp_path / "out")
    assert not any(tmp_path.iterdir())


class Student(LightningModule):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = tiny().requires_grad_(False).eval(), tiny().train()
        self.student.lm_head.requires_grad_(False)

    def training_step(self, ids):
        return (self.student(ids).logits - self.teacher(ids).logits).square().mean()

    def predict_step(self, ids):
        return self.student(ids).logits

    def configure_optimizers(self):
        return torch.optim.Adam(self.student.parameters())


def test_the_lightning_callback_saves_the_student_as_it_predicted(tmp_path):
    model, callback = Student(), WeightNoiseCallback(Q4_0)
    trainer = Trainer(max_epochs=1, callbacks=[callback], accelerator="cpu", barebones=True)
    trainer.fit(model, DataLoader(IDS, 4))
    (predicted,) = trainer.predict(model, DataLoader(IDS, 8))
    callback.save_pretrained(tmp_path / "out")
    assert_same(output(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), predicted)


def test_the_hugging_face_callback_saves_the_model_as_it_predicted(tmp_path):
    callback, rows = HfCallback(Q4_0), [{"input_ids": ids, "labels": ids} for ids in IDS]
    arguments = hf.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", report_to=[])
    trainer = hf.Trainer(tiny(), arguments, train_dataset=rows, callbacks=[callback])
    trainer.train()
    predicted = torch.from_numpy(trainer.predict(rows).predictions)
    callback.save_pretrained(tmp_path / "out")
    assert_same(output(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), predicted)


@pytest.mark.slow
def test_two_processes_write_one_whole_folder():
    run_two_processes("tests.formats.two_processes")
    expected = output(rounded_copy(tiny(tie_word_embeddings=True), Q4_0))
    for folder in ("by_all", "by_the_first", "sharded", "sharded_floats"):
        assert_same(output(hf.AutoModelForCausalLM.from_pretrained(folder)), expected)
