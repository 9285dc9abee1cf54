"""A training step with SDR, beside the other ways to train with noisy weights."""

import copy
from collections.abc import Callable, Iterator

import torch
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss
from ivon import IVON
from torch import Tensor, nn

from benchmarks.harness import Row, interleave, ratio
from benchmarks.minilm import MiniLm, tokens
from lightning_sdr import WeightNoise
from lightning_sdr.models import LitSmallConvNet

Step = Callable[[], None]
_PRIOR = {
    "prior_mu": 0.0,
    "prior_sigma": 1.0,
    "posterior_mu_init": 0.0,
    "posterior_rho_init": -3.0,
    "type": "Reparameterization",
    "moped_enable": False,
}


def with_sdr(model: nn.Module, inputs: Tensor, labels: Tensor) -> Step:
    noise, optimizer = WeightNoise(model, zeta=1.0, early_layer_factor=1.0, beta=1e-4), sgd(model)

    def step() -> None:
        optimizer.zero_grad()
        with noise.sampled():
            nn.functional.cross_entropy(model(inputs), labels).backward()
        noise.update()
        optimizer.step()

    return step


def with_ivon(model: nn.Module, inputs: Tensor, labels: Tensor) -> Step:
    optimizer = IVON(model.parameters(), lr=1e-4, ess=50_000)

    def step() -> None:
        with optimizer.sampled_params(train=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def with_bayesian_torch(model: nn.Module, inputs: Tensor, labels: Tensor) -> Step:
    dnn_to_bnn(model, _PRIOR)
    optimizer = sgd(model.to(inputs.device))

    def step() -> None:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        (loss + get_kl_loss(model) / len(labels)).backward()
        optimizer.step()

    return step


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)


def run(device: torch.device) -> Iterator[Row]:
    mlp = nn.Sequential(*(part for _ in range(4) for part in (nn.ReLU(), nn.Linear(2000, 2000))))
    tasks = {
        "a small convnet": (LitSmallConvNet(width=32).network, torch.randn(100, 3, 32, 32)),
        "a 16M-weight MLP": (mlp, torch.randn(100, 2000)),
        "MiniLM at batch 16": (MiniLm(), tokens(16, 24)),
    }
    makers = {"sdr": with_sdr, "ivon-opt": with_ivon, "bayesian-torch": with_bayesian_torch}
    for task, (model, inputs) in tasks.items():
        labels = torch.randint(2, (len(inputs),), device=device)
        steps = {
            name: make(copy.deepcopy(model).to(device), inputs.to(device), labels)
            for name, make in makers.items()
        }
        times = interleave(steps, device, rounds=9)
        for peer in list(makers)[1:]:
            figure = ratio(times["sdr"], times[peer])
            yield Row(f"Step with SDR every batch on {task}, over `{peer}`", figure, "< 1×")
