"""Evolutional dropout for the length of a fit."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from typing_extensions import override

from lightning_sdr._checks import check_not_reassigned, check_version
from lightning_sdr._names import is_a, plain_name, some_names
from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.callbacks.base import PortableCallback
from lightning_sdr.callbacks.internals import count_saved_batch
from lightning_sdr.dropout.layers import EvolutionalDropout
from lightning_sdr.dropout.surgery import Injection, Surgery

STATE_VERSION = 2
# The constructor checks these and hands them to the surgery. `log_histograms` is read when needed.
_FIXED = ("p", "after", "include", "exclude", "units", "sampler")


@dataclass(eq=False, repr=False)
class EvolutionalDropoutCallback(PortableCallback):
    """Replace a model's dropout with evolutional dropout while it is fitted.

    Each training batch runs with the global generator seeded from the fit's seed, the rank, the
    epoch and the batch, so masks differ between ranks and continue exactly after a resume.
    That seeds whatever else the step draws too. The generator is put back after each batch.
    The dropout inside cuDNN's LSTM and GRU resumes exactly only from an epoch's end.

    A single row, a nested or distributed tensor, a call under `vmap` and a TorchScript export get
    standard dropout. A warning names any layer that does not run in the first step. A layer whose
    rate is only read, as by BERT's attention, keeps standard dropout, at `p` if that is given.

    A layer inside activation checkpointing breaks a compiled graph, which `fullgraph=True` refuses.
    `after` cannot reach into a compiled module that has already run, and `torch.jit.script`
    accepts it only behind a module that takes and returns one tensor.

    Args:
        p: One rate for every layer. By default each keeps its own.
        after: Globs on module names. Add dropout behind these instead of replacing; needs `p`.
        include: Globs on module names. Only these are changed.
        exclude: Globs on module names. These are left alone.
        units: What is dropped: element, channel or last. By default it follows the layer replaced.
        sampler: bernoulli (the default), which gives no unit more than twice the variance of
            standard dropout, or multinomial, as in the paper. A resumed run keeps one it named.
        log_histograms: Send each layer's probabilities to TensorBoard after every epoch, as
            evolutional_dropout/NAME.
    """

    p: float | None = None
    _: KW_ONLY
    after: str | Sequence[str] | None = None
    include: str | Sequence[str] | None = None
    exclude: str | Sequence[str] | None = None
    units: str | None = None
    sampler: str | None = None
    log_histograms: bool = False

    def __post_init__(self) -> None:
        self._surgery = Surgery(
            self.p, self.after, self.include, self.exclude, self.units, self.sampler
        )
        self._injection: Injection | None = None
        self._layers: dict[str, EvolutionalDropout] = {}
        self._seed: int | None = None
        self._sampler = self.sampler
        self._seeded_batch = ExitStack()
        self._checked_first_batch = False

    @override
    def __setattr__(self, name: str, value: object) -> None:
        check_not_reassigned(self, name, _FIXED)
        super().__setattr__(name, value)

    @property
    def probabilities(self) -> dict[str, Tensor]:
        """Each evolutional layer's probabilities in its latest training batch, by name."""
        latest = {name: layer.probabilities for name, layer in self._layers.items()}
        return {name: value for name, value in latest.items() if value is not None}

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "seed": self._seed, "sampler": self._sampler}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        what = "The checkpoint's evolutional dropout state"
        check_version(what, state_dict.get("version"), STATE_VERSION)
        self._seed = state_dict["seed"]
        self._sampler = self.sampler or state_dict.get("sampler")  # Version 1 stores none.

    @override
    def on_load_checkpoint(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        count_saved_batch(trainer)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._seed, self._sampler = None, self.sampler

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._injection = self._surgery.apply(pl_module)
        modules = {plain_name(name): module for name, module in pl_module.named_modules()}
        own = {name: m for name, m in modules.items() if isinstance(m, EvolutionalDropout)}
        self._layers = own | self._injection.layers
        for layer in self._layers.values():
            layer._record_when_compiled, layer._borrowed = True, False
        self._checked_first_batch = False
        rank_zero_info(str(self._injection))
        if self.log_histograms and trainer.is_global_zero and not _histogram_writers(trainer):
            rank_zero_warn("log_histograms=True will do nothing without a TensorBoardLogger.")

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._seed is None:  # A resumed run has its seed from the checkpoint.
            # Drawing it advances the global generator, so that a later fit gets other masks.
            self._seed = trainer.strategy.broadcast(int(torch.randint(2**62, ())))
        # Some strategies load the checkpoint only after the surgery.
        if self._injection is not None and self._sampler != self.sampler:
            for layer in self._injection.layers.values():
                layer.sampler = self._sampler
            rank_zero_info(f"Evolutional dropout keeps the checkpoint's {self._sampler} sampler.")

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        place = (trainer.global_rank, trainer.current_epoch, batch_idx)
        seed = derive_seed(self._seed or 0, "evolutional dropout", *place)
        self._seeded_batch.enter_context(
            seeded_global_generator(seed, pl_module.device, rnn_dropout=batch_idx == 0)
        )

    @override
    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._own_probabilities()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._seeded_batch.close()
        self._own_probabilities()
        if not self._checked_first_batch:
            self._checked_first_batch = True
            self._warn_of_idle_layers()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A module that returns -1 from `on_train_batch_start` comes here with no batch end.
        self._seeded_batch.close()
        if self.log_histograms and trainer.is_global_zero:
            for writer in _histogram_writers(trainer):
                for name, probabilities in self.probabilities.items():
                    tag = f"evolutional_dropout/{name}"
                    writer.add_histogram(tag, probabilities, trainer.global_step)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo()

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._undo()

    def _own_probabilities(self) -> None:
        for layer in self._layers.values():
            layer._own_probabilities()

    def _undo(self) -> None:
        self._seeded_batch.close()
        for layer in self._layers.values():
            layer._record_when_compiled = False
        if self._injection is not None:
            self._injection.remove()
            self._injection = None

    def _warn_of_idle_layers(self) -> None:
        ran = self.probabilities
        idle = [name for name, layer in self._layers.items() if 0 < layer.p < 1 and name not in ran]
        if idle:
            rank_zero_warn(
                f"Evolutional dropout never ran in the first step at {some_names(idle)}: the model "
                "keeps them in evaluation mode, reads only their rate, does not call them, or "
                "gives them no whole batch, as under vmap or in a nested tensor. "
                "Name them in exclude to leave them as they were."
            )


def _histogram_writers(trainer: Trainer) -> list[Any]:
    # Other loggers are not asked for their `experiment`, because that may start a remote run.
    return [
        logger.experiment  # type: ignore[attr-defined]
        for logger in trainer.loggers
        if is_a(logger, "TensorBoardLogger")
    ]
