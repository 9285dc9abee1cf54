"""Other people's models: the gradient is the one at the draw, and μ comes back."""

import copy

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_sdr import (
    DeltaRule,
    RelativeNoise,
    Rounding,
    StochasticDeltaRule,
    WeightNoiseCallback,
)
from tests.callbacks.sdr_support import Probe, fit, on
from tests.helpers import quiet_trainer, snapshot


def images(_):
    return torch.randn(2, 3, 16, 16)


def vectors(length):
    return torch.randn(2, length, 8)


def tokens(length):
    return torch.randint(1, 20, (2, length))


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3), images


def vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=3), images


def lstm():
    return nn.LSTM(8, 4, 2, batch_first=True), vectors


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2), vectors


def sparse_embedding():
    return nn.Sequential(nn.Embedding(20, 8, sparse=True), nn.Linear(8, 2)), tokens


def weight_norm():
    return nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)), vectors


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertForMaskedLM(BertConfig(vocab_size=20, intermediate_size=16, **sizes)), tokens


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, **sizes)), tokens


def loss_of(network, batch):
    torch.manual_seed(0)
    output = network(batch)
    return (output if isinstance(output, torch.Tensor) else output[0]).sin().mean()


class Wrapper(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network, self.draws = network, []

    def training_step(self, batch):
        self.draws.append(snapshot(self.network.named_parameters()))
        return loss_of(self.network, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(
    "make", [resnet, vit, lstm, transformer, sparse_embedding, weight_norm, bert, gpt2]
)
def test_the_rule_holds(make):
    network, make_batch = make()
    batches = [make_batch(length) for length in (3, 7)]
    oracle, module = copy.deepcopy(network), Wrapper(network)
    means = snapshot(network.named_parameters())
    settings = {"sigma_init": 0.01, "every_n_steps": 1, "early_layer_factor": 1}
    callback = StochasticDeltaRule(max_ratio=None, **settings)
    trainer = quiet_trainer(callback, max_epochs=1)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))

    sigma = {name: torch.full_like(mean, 0.01) for name, mean in means.items()}
    for batch, draw in zip(batches, module.draws, strict=True):
        assert not any(torch.equal(draw[name], means[name]) for name in means)
        oracle.load_state_dict(draw, strict=False)
        oracle.zero_grad()
        loss_of(oracle, batch).backward()
        for name, parameter in oracle.named_parameters():
            means[name] = means[name] - 0.1 * parameter.grad.to_dense()
            sigma[name] = 0.7 * (sigma[name] + 0.05 * parameter.grad.to_dense().abs())
    if make is bert:
        for name in sigma:
            if "word_embeddings" in name:
                sigma[name][0] = 0
    torch.testing.assert_close(dict(network.named_parameters()), means)
    torch.testing.assert_close(callback.sigma, {f"network.{n}": s for n, s in sigma.items()})


SCRIPTS = {
    "scripted": torch.jit.script,
    "traced": lambda layers: torch.jit.trace(layers, torch.ones(4, 8)),
    "frozen": lambda layers: torch.jit.freeze(torch.jit.script(layers.eval()), ["training"]),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
@pytest.mark.parametrize("way", SCRIPTS)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("rule", [DeltaRule(), RelativeNoise(0.2), Rounding(4)])
def test_a_torchscript_submodule_trains_as_the_eager_one_does(way, trains, rule):
    ends = []
    for convert in (SCRIPTS[way], lambda layers: layers):
        module = Probe(hidden=lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Identity()))
        torch.manual_seed(0)
        helper = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).requires_grad_(
            trains and way != "frozen"
        )
        module.net[1][1] = convert(helper)
        save = on("on_before_backward", lambda trainer, _: trainer.save_checkpoint("step"))
        exclude = "*1.1.*" if way == "frozen" and convert is not SCRIPTS[way] else None
        fit(module, WeightNoiseCallback(rule, exclude=exclude, seed=0), save, validate=True)
        ends.append([module.net[0].weight, module.net[1][0].running_var])
    torch.testing.assert_close(*ends)
