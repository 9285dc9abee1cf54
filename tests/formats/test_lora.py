"""With `merge_lora`, every way out ships the rounded merged weights that evaluation used."""

import copy

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

pytest.importorskip("compressed_tensors")

import peft
import transformers as hf

from lightning_sdr import Rounding, WeightNoiseCallback, round_as_trained, save_pretrained
from tests.formats.support import IDS, Q4_0, assert_same, output, rounded_copy, snapshot, tiny
from tests.helpers import quiet_trainer

TWO_BITS = Rounding(2, group_size=16)  # A second rounding would move these.


class Tuner(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, ids):
        return self.network(ids, labels=ids).loss

    def predict_step(self, ids):
        return self.network(ids).logits

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def adapted(model=None, **options):
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "up_proj"]} | options)
    return peft.get_peft_model(model or tiny(), config)


def train(network, *callbacks):
    """Return what evaluation gave at the end."""
    trainer = quiet_trainer(*callbacks, max_epochs=1)
    trainer.fit(module := Tuner(network.train()), DataLoader(IDS, 4))
    trainer.save_checkpoint("end.ckpt")
    return trainer.predict(module, DataLoader(IDS, 8))[0]


def assert_as_evaluated(model, evaluated):
    # Evaluation adds the adapter's output to the base's, and so rounds its floats in another order.
    torch.testing.assert_close(output(model), evaluated, atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:All adapters are already merged")
@pytest.mark.parametrize("rule", [Q4_0, TWO_BITS], ids=["signed", "torchao"])
@pytest.mark.parametrize("way", ["round_weights", "to_torchao", "checkpoint"])
def test_the_model_in_memory_holds_the_rounded_merge_before_and_after_unloading(way, rule):
    network, callback = adapted(), WeightNoiseCallback(rule, frozen=True, merge_lora=True)
    evaluated = train(network, callback)
    assert_as_evaluated(network, evaluated)
    with callback.exact():
        expected = rounded_copy(copy.deepcopy(network).merge_and_unload(), rule)
    if way == "checkpoint":
        round_as_trained(Tuner(network), torch.load("end.ckpt", weights_only=True))
    else:
        getattr(callback, way)()
    assert_as_evaluated(network, evaluated)
    assert_same(output(network), output(expected))
    assert_same(output(network.merge_and_unload()), output(expected))


def injected():
    (model := tiny()).add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    return model


@pytest.mark.parametrize(
    ("make", "selection"),
    [
        (adapted, {}),
        (adapted, {"frozen": True, "exclude": "*q_proj*"}),
        (injected, {"frozen": True}),
        (lambda: adapted(modules_to_save=["lm_head"], use_rslora=True), {}),
        (lambda: adapted(target_modules=["embed_tokens", "v_proj"]), {}),
        (lambda: adapted(tiny("gpt2"), target_modules=["c_attn"], fan_in_fan_out=True), {}),
    ],
)
@pytest.mark.parametrize("packed", [True, False])
def test_the_folder_holds_a_plain_model_and_the_adapters_stay(make, selection, packed):
    network, callback = make(), WeightNoiseCallback(Q4_0, merge_lora=True, **selection)
    evaluated = train(network, callback)
    before = snapshot(network)
    callback.save_pretrained("out", packed=packed)
    assert_same(network.state_dict(), before)
    loaded, report = hf.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert not any("lora" in name for name in loaded.state_dict())
    assert_as_evaluated(loaded, evaluated)


@pytest.mark.parametrize("way", ["round_weights", "to_torchao"])
def test_a_model_that_was_rounded_in_memory_can_still_be_saved(way):
    network, callback = adapted(), WeightNoiseCallback(TWO_BITS, merge_lora=True)
    evaluated = train(network, callback)
    getattr(callback, way)()
    callback.save_pretrained("out")
    assert_as_evaluated(hf.AutoModelForCausalLM.from_pretrained("out"), evaluated)


def test_a_refused_hand_off_keeps_the_adapters():
    network, callback = (
        adapted(),
        WeightNoiseCallback(Rounding(quantizer=torch.round), merge_lora=True),
    )
    train(network, callback)
    before = snapshot(network)
    with pytest.raises(ValueError, match="no integers"):
        callback.to_torchao()
    assert_same(network.state_dict(), before)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False),
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
        peft.IA3Config(target_modules=["up_proj"], feedforward_modules=["up_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_adapters_that_were_not_merged_are_refused(config, tmp_path):
    with pytest.raises(ValueError, match="merge_lora=True"):
        save_pretrained(peft.get_peft_model(tiny(), config), Q4_0, "out")
    assert not any(tmp_path.iterdir())


def test_the_folder_holds_what_two_callbacks_rounded():
    narrow = WeightNoiseCallback(TWO_BITS, include="*.layers.*")
    wide = WeightNoiseCallback(Q4_0, exclude="*.layers.*", name="ends")
    evaluated = train(tiny(), narrow, wide)
    narrow.save_pretrained("out")
    assert_same(output(hf.AutoModelForCausalLM.from_pretrained("out")), evaluated)
