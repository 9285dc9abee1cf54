"""The callback on networks that know nothing of this package."""

import re

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torchvision import models

from lightning_sdr.callbacks.evolutional_dropout import EvolutionalDropoutCallback
from tests.helpers import quiet_trainer

LENGTHS = [5, 9, 3]


class Wrapped(LightningModule):
    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def training_step(self, batch):
        return (self.call(self.net, batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(net, batches, call=nn.Module.__call__, **options):
    """Train, check that the network is whole again, and return each layer's number of units."""
    modules, before = list(net.modules()), [p.clone() for p in net.parameters()]
    keys, callback = list(net.state_dict()), EvolutionalDropoutCallback(**options)
    quiet_trainer(callback, max_epochs=1).fit(Wrapped(net, call), batches)
    assert list(net.modules()) == modules
    assert list(net.state_dict()) == keys
    assert not any("forward" in vars(m) or m._forward_hooks for m in modules)
    assert all(p.isfinite().all() for p in net.parameters())
    assert not all(map(torch.equal, before, net.parameters()))
    return {name.removeprefix("net."): len(p) for name, p in callback.probabilities.items()}


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def images():
    return loader([torch.randn(8, 3, 32, 32)])


def sequences():
    return loader([torch.randn(4, length, 8) for length in LENGTHS])


def tokens():
    return loader([torch.randint(20, (4, length)) for length in LENGTHS])


def test_resnet_gets_channel_dropout_behind_its_stages():
    resnet = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=2)
    units = fit(resnet, images(), p=0.5, after="net.layer[12]", units="channel")
    assert units == {"layer1": 64, "layer2": 128}


def test_vit_warns_of_its_zero_rates_and_takes_a_given_one():
    def vit():
        return models.VisionTransformer(32, 16, 1, 2, hidden_dim=8, mlp_dim=12, num_classes=2)

    with pytest.warns(UserWarning, match="every rate is 0"):
        assert fit(vit(), images()) == {}
    assert sorted(fit(vit(), images(), p=0.3).values()) == [8, 8, 8, 12]


def test_efficientnet_s_in_place_dropout_is_replaced():
    stages = [models.efficientnet.MBConvConfig(1, 3, 1, 8, 8, 1, 1.0, 1.0)]
    net = models.EfficientNet(stages, dropout=0.3, num_classes=2)
    assert net.classifier[0].inplace
    assert fit(net, images()) == {"classifier.0": 32}


@pytest.mark.parametrize("packed", [False, True])
def test_lstm_gets_dropout_on_its_outputs_but_not_its_state(packed):
    def call(lstm, x):
        lengths = [x.shape[1], 3, 2, 1]
        outputs, (hidden, _) = lstm(pack_padded_sequence(x, lengths, True) if packed else x)
        assert outputs.data.eq(0).any()
        assert not hidden.eq(0).any()
        return outputs.data if packed else outputs

    assert fit(nn.LSTM(8, 6, batch_first=True), sequences(), call, p=0.5, after="net") == {"net": 6}


def test_transformer_encoder():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 1)
    units = fit(net, sequences())
    assert units == {"layers.0.dropout": 12, "layers.0.dropout1": 8, "layers.0.dropout2": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "idle"),
    [("bert", "net.encoder.layer.0.attention.self.dropout"), ("gpt2", "net.h.0.attn.attn_dropout")],
)
def test_hugging_face_attention_dropout_is_reported_as_never_run(kind, idle):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.AutoConfig.for_model(kind, **sizes, bos_token_id=0, eos_token_id=0)
    net = transformers.AutoModel.from_config(config).train()
    with pytest.warns(UserWarning, match=f"never ran in the first step at {re.escape(idle)}:"):
        units = fit(net, tokens(), lambda net, x: net(x).last_hidden_state)
    assert list(units.values()) == [8, 8, 8]
