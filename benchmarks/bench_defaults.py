"""Whether the one line harms a run that converges without it, on problems that it was not made for.

A run is scored by the share of its first loss that is left, in the model as the fit leaves it. It
has converged below a half. It ends much worse than its control if it has three times as much left,
and more than a ten-thousandth.
"""

import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.datasets import load_diabetes, load_digits, load_wine
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate, mse_loss
from torch.utils.data import DataLoader

from benchmarks.harness import Row
from lightning_sdr import (
    EvolutionalDropoutCallback,
    RelativeNoise,
    Rounding,
    StochasticDeltaRule,
    WeightNoiseCallback,
)

SCALES = (1e-3, 1e-1, 1.0, 1e2, 1e4)
OPTIMIZERS = ("sgd", "adam")


@cache
def digits() -> tuple[Tensor, Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels[:384]).float() / 16, torch.tensor(labels[:384])


@cache
def unscaled_targets() -> tuple[Tensor, Tensor]:
    inputs, targets = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True))
    return inputs / inputs.std(0), targets[:, None]


@cache
def unlike_features() -> tuple[Tensor, Tensor]:
    inputs, labels = load_wine(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(inputs).float()[order], torch.tensor(labels)[order]


def words() -> tuple[Tensor, Tensor]:
    return (ids := torch.randint(100, (384,))), ids % 4


def photos() -> tuple[Tensor, Tensor]:
    images = interpolate(digits()[0][:192].view(-1, 1, 8, 8), 32, mode="bilinear")
    return images.expand(-1, 3, -1, -1), digits()[1][:192]


def few_points() -> tuple[Tensor, Tensor]:
    inputs = torch.randn(24, 5)
    return inputs, inputs @ torch.randn(5, 1) / 2


def one_unscaled_column() -> tuple[Tensor, Tensor]:
    inputs = torch.randn(960, 6)
    return inputs * torch.tensor([1, 1, 1, 1, 1, 500]), (inputs[:, :5].sum(1) > 0).long()


def counts() -> tuple[Tensor, Tensor]:
    drawn = torch.poisson(Rates.TRUE.expand(640, -1))
    return drawn, drawn


def a_curve() -> tuple[Tensor, Tensor]:
    points = 2 * torch.rand(12_800, 1) - 1
    return points, torch.sin(math.pi * points)


def two_scales() -> tuple[Tensor, Tensor]:
    inputs = torch.randn(1280, 12)
    return inputs * torch.tensor([1] * 8 + [30] * 4), (inputs[:, :8].sum(1) > 0).long()


def far_from_zero() -> tuple[Tensor, Tensor]:
    inputs = torch.randn(2560, 8)
    return inputs + 10, inputs.sum(1, keepdim=True) / 8**0.5


def mlp(inputs: int, outputs: int, middle: Callable[[], nn.Module] = nn.Identity) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 32), middle(), nn.ReLU(), nn.Linear(32, outputs))


def zero_initialised() -> nn.Module:
    network = mlp(64, 10, partial(nn.LayerNorm, 32))
    for parameter in network[-1].parameters():
        nn.init.zeros_(parameter)
    return network


class Tempered(nn.Module):
    """Two learned scalars: one divides the scores, and one is a logarithm, as CLIP's is."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(64, 10)
        self.temperature = nn.Parameter(torch.tensor(0.07))
        self.log_scale = nn.Parameter(torch.tensor(2.66))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(inputs) * self.log_scale.exp() / (200 * self.temperature)


class Rates(nn.Module):
    """Poisson rates of very different sizes, none of which may become negative."""

    TRUE = torch.tensor([0.1, 0.3, 1, 5, 40])

    def __init__(self) -> None:
        super().__init__()
        self.rates = nn.Parameter(2 * self.TRUE.clamp(max=0.5) + self.TRUE)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.rates.expand_as(inputs)


def excess_poisson_loss(rates: Tensor, drawn: Tensor) -> Tensor:
    best = drawn.mean(0)
    return (rates - best - torch.xlogy(drawn, rates) + torch.xlogy(drawn, best)).mean()


def resnet() -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


@dataclass(frozen=True)
class Problem:
    """`sgd` and `adam` are learning rates that converge at a loss scale of 1."""

    network: Callable[[], nn.Module]
    data: Callable[[], tuple[Tensor, Tensor]] = digits
    sgd: float = 0.05
    adam: float = 0.01
    epochs: int = 6
    batch: int = 32
    measure: Callable[[Tensor, Tensor], Tensor] | None = None
    decays: bool = False
    stops_early: bool = False
    callbacks: Callable[..., list[Callback]] = lambda **options: [StochasticDeltaRule(**options)]


PROBLEMS = {
    "unscaled targets": Problem(partial(mlp, 10, 1), unscaled_targets, sgd=1e-4, adam=0.03),
    "unscaled features": Problem(partial(mlp, 13, 3), unlike_features, sgd=1e-5, epochs=20),
    "classifier": Problem(partial(mlp, 64, 10)),
    "BatchNorm": Problem(partial(mlp, 64, 10, partial(nn.BatchNorm1d, 32))),
    "scalars": Problem(Tempered, sgd=0.01),
    "zero-initialised": Problem(zero_initialised),
    "embedding": Problem(
        lambda: nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 4)), words, 0.2
    ),
}
_NORMED = partial(mlp, 8, 1, partial(nn.BatchNorm1d, 32))
# These are tried with Adam alone, at a loss scale of 1.
SPECIAL_PROBLEMS = {
    "one unscaled column": Problem(partial(nn.Linear, 6, 2), one_unscaled_column, decays=True),
    "a vector of rates": Problem(Rates, counts, measure=excess_poisson_loss, decays=True),
    "one long epoch": Problem(
        lambda: nn.Sequential(nn.Linear(1, 24), nn.Tanh(), mlp(24, 1)),
        a_curve,
        epochs=1,
        measure=partial(mse_loss, reduction="sum"),
        decays=True,
    ),
    "dropout at 0.3, columns of two scales": Problem(
        lambda: nn.Sequential(nn.Dropout(0.3), mlp(12, 2)),
        two_scales,
        callbacks=lambda: [EvolutionalDropoutCallback()],
    ),
    "lasting noise, BatchNorm and early stopping": Problem(
        _NORMED,
        far_from_zero,
        adam=0.003,
        epochs=100,
        batch=64,
        stops_early=True,
        callbacks=lambda: [WeightNoiseCallback(RelativeNoise(0.3))],
    ),
    "`Rounding` and BatchNorm, as shipped": Problem(
        _NORMED,
        far_from_zero,
        adam=0.003,
        batch=64,
        callbacks=lambda: [WeightNoiseCallback(Rounding(4))],
    ),
}
PRETRAINED = Problem(resnet, photos, sgd=0.05, adam=3e-3, epochs=8)
TINY = Problem(
    lambda: nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 1)),
    few_points,
    sgd=0.02,
    epochs=8,
    batch=8,
    callbacks=lambda: [StochasticDeltaRule(), EvolutionalDropoutCallback()],
)


class Task(LightningModule):
    def __init__(self, problem: Problem, optimizer: str, scale: float) -> None:
        super().__init__()
        self.network, self.problem = problem.network(), problem
        self.optimizer, self.scale = optimizer, scale

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        measure = mse_loss if targets.is_floating_point() else cross_entropy
        return (self.problem.measure or measure)(self.network(inputs), targets)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.scale * self.loss(*batch)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val", self.loss(*batch), batch_size=1)

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer()
        if not self.problem.decays:
            return optimizer
        steps = int(self.trainer.estimated_stepping_batches)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]

    def _optimizer(self) -> torch.optim.Optimizer:
        # The scalars get a gentler rate, or the temperature's own steps would take it through 0.
        rate = self.problem.adam if self.optimizer == "adam" else self.problem.sgd / self.scale
        groups = [{"params": [p], "lr": rate if p.dim() else rate / 1e3} for p in self.parameters()]
        if self.optimizer == "adam":
            return torch.optim.Adam(groups)
        return torch.optim.SGD(groups, momentum=0.9)


def loss_left(problem: Problem, optimizer: str, scale: float, seed: int, *ours: Callback) -> float:
    """Return the final loss over the first, and infinity for NaN."""
    torch.manual_seed(seed)
    task, data = Task(problem, optimizer, scale), problem.data()
    before = task.eval().loss(*data).item()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=problem.epochs,
        callbacks=[*ours, *([EarlyStopping("val")] if problem.stops_early else [])],
        enable_checkpointing=False,
        **quiet,
    )
    batches = list(zip(*(part.split(problem.batch) for part in data), strict=True))
    with warnings.catch_warnings(action="ignore"):
        validation = DataLoader([data], batch_size=None) if problem.stops_early else None
        trainer.fit(task.train(), DataLoader(batches, batch_size=None), validation)
    return (task.eval().loss(*data) / before).nan_to_num(torch.inf).item()


def pairs(
    problem: Problem, cases: Iterable[tuple[str, float, int]], **options: object
) -> list[tuple[float, float]]:
    """Return the loss left without and with the callbacks, wherever the plain run converges."""
    found = []
    for case in cases:
        if (plain := loss_left(problem, *case)) < 0.5:
            ours = loss_left(problem, *case, *problem.callbacks(**options))
            found.append((plain, ours))
    return found


def is_much_worse(plain: float, ours: float) -> bool:
    return ours > max(3 * plain, 1e-4)


def _row(name: str, found: list[tuple[float, float]]) -> Row:
    plain, ours = zip(*found, strict=True)
    shares = (f"{statistics.median(s):.2g} (at most {max(s):.3g})" for s in (ours, plain))
    worse = f"{sum(is_much_worse(*pair) for pair in found)} of {len(found)} end much worse"
    diverged = f"{sum(share > 1 for share in ours)} diverge"
    return Row(name, f"{worse}, {diverged}; loss left {' against '.join(shares)}", "none")


def run(device: torch.device) -> Iterator[Row]:
    for name, problem in PROBLEMS.items():
        yield _row(name, pairs(problem, product(OPTIMIZERS, SCALES, range(3))))
    for name, problem in SPECIAL_PROBLEMS.items():
        yield _row(name, pairs(problem, product(["adam"], [1.0], range(10))))
    yield _row("pre-trained ResNet-18", pairs(PRETRAINED, product(OPTIMIZERS, (1.0, 1e4), [0])))
    yield _row("57 weights, both callbacks", pairs(TINY, product(["sgd"], [1.0], range(300))))
