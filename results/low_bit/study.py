"""Fine-tunes one starting model in several ways, tunes each alike, and keeps the test scores."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from lightning_sdr import NoiseRule, WeightNoise

SEEDS = (1, 2, 3)
EXACT = "exact"
PLAIN = "Plain training"

Scores = dict[str, list[float]]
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


class Task(ABC):
    """Data, a model and its training. Lower scores are better.

    Attributes:
        part: The submodule whose weights are rounded or noisy.
        rates: The learning rates that each way tries.
    """

    name: str
    part: str
    first_steps: int
    first_rate: float
    further_steps: int
    rates: tuple[float, ...]
    bfloat16 = False

    @abstractmethod
    def new_model(self) -> nn.Module: ...

    @abstractmethod
    def batches(self, seed: int) -> Iterator[Any]: ...

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor: ...

    @abstractmethod
    def score(self, model: nn.Module, split: str) -> float: ...

    def optimizer(self, model: nn.Module, rate: float) -> Optimizer:
        return torch.optim.AdamW(model.parameters(), rate, fused=True)

    def schedule(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        return CosineAnnealingLR(optimizer, steps)

    def calibrate(self, model: nn.Module) -> None:
        """Fit whatever depends on the deployed weights, from training data."""
        return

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

    @cached_property
    def start(self) -> nn.Module:
        """The shared starting model. It is kept in runs/, for a study that is run again."""
        torch.manual_seed(0)
        model, path = self.new_model(), Path("runs", "low-bit", f"{self.name}.pt")
        if not path.exists():
            self.train(model, plain, self.first_steps, self.first_rate, seed=0)
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path, weights_only=True))
        return model


@dataclass(frozen=True)
class Way:
    """Its settings by name, the conditions that choose among them, and those that are scored."""

    settings: Mapping[str, tuple[Method, float]]
    aims: Sequence[str]
    conditions: Sequence[str]


def at_each_rate(task: Task, method: Method) -> dict[str, tuple[Method, float]]:
    return {f"learning rate {rate:g}": (method, rate) for rate in task.rates}


Scorer = Callable[[nn.Module, str, str], float]


def _run(task: Task, way: Way, score: Scorer) -> dict[str, Any]:
    def fine_tune(setting: str, seed: int) -> nn.Module:
        method, rate = way.settings[setting]
        return task.train(copy.deepcopy(task.start), method, task.further_steps, rate, seed)

    models = {setting: fine_tune(setting, SEEDS[0]) for setting in way.settings}
    tuning = {
        setting: np.mean([score(model, "validation", aim) for aim in way.aims])
        for setting, model in models.items()
    }
    chosen = min(tuning, key=lambda setting: np.nan_to_num(tuning[setting], nan=np.inf))
    finals = [models[chosen], *(fine_tune(chosen, seed) for seed in SEEDS[1:])]
    test = {each: [score(model, "test", each) for model in finals] for each in way.conditions}
    return {"validation": tuning, "chosen": chosen, "test": test}


def test_scores(name: str, task: Task, ways: Mapping[str, Way], score: Scorer) -> dict[str, Scores]:
    """Run the ways that `name`.json, beside this file, does not have yet."""
    path = Path(__file__).with_name(f"{name}.json")
    runs = json.loads(path.read_text()) if path.exists() else {}
    for title, way in ways.items():
        if title not in runs:
            runs[title] = _run(task, way, score)
            path.write_text(json.dumps(runs, indent=1) + "\n")
    return {title: runs[title]["test"] for title in ways}


def spread(values: Sequence[float] | None) -> str:
    digits = 3 if values and max(values) < 5 else 1
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}" if values else ""


def interval(values: np.ndarray, form: str) -> str:
    """Format the seeds' mean and its 95% t interval."""
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{values.mean():{form}} [{low:{form}}, {high:{form}}]"


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |")
