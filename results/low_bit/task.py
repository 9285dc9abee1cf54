"""Fine-tunes one starting model in several arms, and tunes each alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from lightning_sdr import NoiseRule, WeightNoise
from results.low_bit.ledger import SEEDS, Figures, Ledger

PLAIN = "Plain training"

Step = Callable[[Callable[[], None]], None]
# Prepares a part of the model, yields what runs each forward and backward pass, and undoes itself.
Method = Callable[[nn.Module, Optimizer, int, int], AbstractContextManager[Step]]


def plain(*_: object) -> AbstractContextManager[Step]:
    return nullcontext(lambda backward: backward())


def ours(rule: NoiseRule) -> Method:
    def method(part: nn.Module, _: Optimizer, steps: int, seed: int) -> nullcontext[Step]:
        noise = WeightNoise(part, rule=rule, total_steps=steps, seed=seed)

        def step(backward: Callable[[], None]) -> None:
            with noise.sampled():
                backward()
            noise.update()

        return nullcontext(step)

    return method


class Arm(NamedTuple):
    """Its method and learning rate in each setting, and the widths that it is trained for."""

    name: str
    settings: Mapping[str, tuple[Method, float]]
    widths: tuple[int, ...] = ()


def at_rates(method: Method, rates: Iterable[float]) -> dict[str, tuple[Method, float]]:
    return {f"rate {rate:g}": (method, rate) for rate in rates}


class Task(ABC):
    """Data, a model and its training. Lower scores are better.

    Attributes:
        part: The submodule whose weights are rounded or noisy.
        first_steps: The steps of plain training that all arms and seeds share.
    """

    name: str
    part: str
    first_steps, first_rate = 0, 0.0
    further_steps: int
    bfloat16 = False

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.name)

    @abstractmethod
    def new_model(self) -> nn.Module: ...

    @abstractmethod
    def batches(self, seed: int) -> Iterator[Any]: ...

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor: ...

    @abstractmethod
    def score(self, model: nn.Module, split: str) -> float: ...

    @abstractmethod
    def validate(self, model: nn.Module, arm: Arm) -> float:
        """Score the model on validation data, in the form in which the arm would ship it."""

    def optimizer(self, model: nn.Module, rate: float) -> Optimizer:
        return torch.optim.AdamW(model.parameters(), rate, fused=True)

    def schedule(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        return CosineAnnealingLR(optimizer, steps)

    def train(
        self, model: nn.Module, method: Method, steps: int, rate: float, seed: int
    ) -> nn.Module:
        torch.manual_seed(seed)
        optimizer, batches = self.optimizer(model.train(), rate), self.batches(seed)

        def backward() -> None:
            with torch.autocast("cpu", enabled=self.bfloat16):
                loss = self.loss(model, next(batches))
            loss.backward()

        with method(model.get_submodule(self.part), optimizer, steps, seed) as step:
            schedule = self.schedule(optimizer, steps)
            for _ in range(steps):
                optimizer.zero_grad()
                step(backward)
                optimizer.step()
                schedule.step()
        optimizer.zero_grad()
        return model.eval()

    def kept(self, model: nn.Module, train: Callable[[], object], *name: object) -> nn.Module:
        """Train the model, or load it from runs/ if that has been done before."""
        if not (path := self.ledger.place(*name, "weights.pt")).exists():
            train()
            torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path, weights_only=True, mmap=True))
        return model.eval()

    def start(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.new_model()
        train = partial(self.train, model, plain, self.first_steps, self.first_rate, seed=0)
        return self.kept(model, train, "start") if self.first_steps else model

    def trained(self, arm: Arm, setting: str, seed: int) -> nn.Module:
        """Return the model with its exact weights."""
        model, (method, rate) = self.start(), arm.settings[setting]
        train = partial(self.train, model, method, self.further_steps, rate, seed)
        return self.kept(model, train, arm.name, setting, seed)

    def chosen(self, arm: Arm) -> str:
        def validate(setting: str) -> float:
            model = self.trained(arm, setting, SEEDS[0])
            with torch.no_grad():
                return self.validate(model, arm)

        return self.ledger.best(arm.name, arm.settings, validate)

    def tuned(self, arm: Arm, seed: int) -> nn.Module:
        return self.trained(arm, self.chosen(arm), seed)

    def test_each(self, arms: Iterable[Arm], measure: Callable[[nn.Module, Arm], Figures]) -> None:
        def figures(arm: Arm, seed: int) -> Figures:
            return measure(self.tuned(arm, seed), arm)

        for arm in arms:
            for seed in SEEDS:
                self.ledger.test(arm.name, seed, partial(figures, arm, seed))
