"""A module that shows what it trained at, and the rule written out by hand."""

import copy

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.helpers import (
    FIXTURES,
    WEIGHTS_ONLY,
    assert_same,
    averaging_callback,
    quiet_trainer,
    snapshot,
)

BATCHES = 6
_EXAMPLES = torch.randn(BATCHES, 4, 6, generator=torch.Generator().manual_seed(1))


def loader():
    return DataLoader(range(BATCHES), batch_size=None)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(BATCHES))


def loss_of(network, index):
    weight = next(network.parameters())
    examples = _EXAMPLES[index % BATCHES].to(weight.device, weight.dtype)
    return (network(examples[:, :5]) - examples[:, 5:]).square().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01)


def standstill(parameters):
    """With it μ never moves, so any change to a weight is noise that was left behind."""
    return torch.optim.SGD(parameters, 0.0)


class Probe(LightningModule):
    """Picks its batch by index, so a resumed run gets the same batches as an unbroken one."""

    def __init__(self, optimizer=sgd, hidden=nn.Tanh):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(5, 8), hidden(), nn.Linear(8, 1))
        self.optimizer = optimizer
        self.first = snapshot(self.named_parameters())
        self.draws = []

    def training_step(self, batch, batch_idx):
        self.draws.append(snapshot(self.named_parameters()))
        return loss_of(self.net, batch_idx + self.global_rank)

    def validation_step(self, batch, batch_idx):
        self.log("val", loss_of(self.net, batch_idx), batch_size=1)

    def configure_optimizers(self):
        return self.optimizer([p for p in self.parameters() if p.requires_grad])

    def assert_unmoved(self, tensors=None):
        assert_same(self.named_parameters() if tensors is None else tensors, self.first)

    def drew_noise(self):
        return [not torch.equal(d["net.0.weight"], self.first["net.0.weight"]) for d in self.draws]


def fit(module, *callbacks, validate=False, ckpt_path=None, **options):
    trainer = quiet_trainer(*callbacks, **options)
    if not validate:
        trainer.limit_val_batches = 0
    resume = {"ckpt_path": ckpt_path, **WEIGHTS_ONLY} if ckpt_path else {}
    trainer.fit(module, loader(), loader(), **resume)
    return trainer


class MidFitFinder(LearningRateFinder):
    """Searches before the second epoch, and not at the fit's start."""

    def __init__(self):
        super().__init__(num_training_steps=20, update_attr=False, early_stop_threshold=None)

    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


def on(hook, action):
    """Return a callback that calls `action(trainer, module)` in that hook."""
    method = {hook: lambda self, trainer, module, *_, **__: action(trainer, module)}
    return type("On", (Callback,), method)()


def by_hand(module, due, *, accumulate=1, clip=None, context=torch.enable_grad, sigma=0.1):
    """Replay `module`'s draws under the default β and ζ. Return μ, σ and every ε."""
    means = copy.deepcopy(module.net)
    means.load_state_dict({name.removeprefix("net."): v for name, v in module.first.items()})
    drawn = copy.deepcopy(means)
    optimizer = module.optimizer(means.parameters())
    named = dict(means.named_parameters("net"))
    sigmas = {name: torch.full(mean.shape, sigma) for name, mean in named.items()}
    epsilons, steps = [], 0
    drawn.zero_grad()
    for count, draw in enumerate(module.draws):
        epoch, batch = divmod(count, BATCHES)
        drawn.load_state_dict({name.removeprefix("net."): v for name, v in draw.items()})
        epsilons += [((draw[n] - named[n].detach()) / sigmas[n]).flatten() for n in named]
        with context():
            loss = loss_of(drawn, batch)
        (loss / accumulate).backward()
        if (batch + 1) % accumulate and batch + 1 < BATCHES:
            continue
        steps += 1
        for index, (name, weight) in enumerate(drawn.named_parameters("net")):
            named[name].grad, weight.grad = weight.grad, None
            if due(steps, batch + 1):
                zeta = (0.9 if index < 2 else 1) * (0.7 / (1 + 0.1 * epoch))
                sigmas[name] = zeta * (sigmas[name] + 0.05 * named[name].grad.abs().float())
        if clip:
            nn.utils.clip_grad_norm_(means.parameters(), clip)
        optimizer.step()
    return named, sigmas, torch.cat(epsilons)


def fp16(scale):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


class Manual(Probe):
    def __init__(self, raw, closure):
        super().__init__()
        self.automatic_optimization = False
        self.raw, self.closure = raw, closure

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=not self.raw)

        def closure():
            optimizer.zero_grad()
            self.manual_backward(Probe.training_step(self, batch, batch_idx))

        if self.closure == "keyword":
            optimizer.step(closure=closure)
        elif self.closure == "positional":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


class Witness(Callback):
    """Checks for μ in every hook outside a step."""

    def look(self, trainer, module, *_, **__):
        module.assert_unmoved()

    on_train_batch_end = on_train_epoch_start = on_train_epoch_end = on_train_end = look
    on_validation_start = on_validation_batch_start = on_exception = on_predict_start = look
    on_before_optimizer_step = on_after_backward = look


def assert_ends_as_released(name, module, callback):
    """The fixture holds what the release that wrote a checkpoint made of it."""
    end = torch.load(FIXTURES / "ends_v1.pt", weights_only=True)[name]
    torch.testing.assert_close(dict(module.state_dict()), end["weights"])
    if "sigma" in end:
        vectors = [name for name, sigma in end["sigma"].items() if sigma.dim() == 1]
        torch.testing.assert_close(
            *([s[n] for n in vectors] for s in (callback.sigma, end["sigma"]))
        )


def weights_in(path):
    return torch.load(path, weights_only=True)["state_dict"]


class SkipsSteps(Probe):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if batch_idx % 2 else loss


class EndsEpochsEarly(Probe):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


def constant_averaging(**options):
    """Average after every step and epoch."""

    class Always(averaging_callback("WeightAveraging")):
        def should_update(self, step_idx=None, epoch_idx=None):
            return True

    return Always(**options)
